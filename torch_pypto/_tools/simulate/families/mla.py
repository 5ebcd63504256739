"""DeepSeek V2 to V3.2, and their like."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...._executors.ascend.pypto.cost_model import kernel_for
from ...._ops.contract import Contract
from ...._ops.families.mla import LIGHTNING_INDEXER, MLA_BLOCK, MLA_FRONT
from ...._ops.operands import Operands
from ..workload import Step, Workload, bytes_of
from .moe import Mixture, mixture_of

_INDEXER = "index_q_weight index_k_weight index_norm index_norm_bias index_head_weight index_cache"
_FRONT_ALONE = (
    "This is the front of a layer, up to the output projection. The experts are too large for one "
    "card: --tp prices a whole layer."
)
_WITH_INDEXER = (
    "This layer has an indexer, which counts as part of the prolog. A layer that reuses its choice "
    "costs less."
)


@dataclass(frozen=True)
class Mla:
    """A `q_rank` or `top_k` of 0 leaves out the query's low rank or the indexer."""

    mixture: Mixture
    layers: int
    vocab: int
    heads: int
    q_rank: int
    kv_rank: int
    plain_dim: int
    rope_dim: int
    value_dim: int
    index_heads: int = 0
    index_dim: int = 0
    top_k: int = 0
    deinterleave: bool = True
    interleaved: bool = False
    shares_choice: bool = False  # its indexer is an op of its own

    def call(self, contract: Contract, step: Step) -> Operands:
        heads, hidden = step.share(self.heads, "num_attention_heads"), self.mixture.hidden
        head_dim = self.plain_dim + self.rope_dim
        sizes = vars(self) | {
            "hidden": hidden,
            "heads": heads,
            "head_dim": head_dim,
            "q_input": self.q_rank or hidden,
            "q_up_width": heads * head_dim,
            "kv_down_width": self.kv_rank + self.rope_dim,
            "kv_up_width": heads * (self.plain_dim + self.value_dim),
            "q_width": heads * self.value_dim,
            "index_width": self.index_heads * self.index_dim,
        }
        optional = ["q_down_weight", "q_down_norm"] if self.q_rank else []
        optional += _INDEXER.split() if self.top_k and not self.shares_choice else []
        scalars = {"heads": heads, "top_k": self.top_k, "deinterleave": self.deinterleave}
        call = step.call(contract, sizes, optional, interleaved=self.interleaved, **scalars)
        if contract is LIGHTNING_INDEXER:
            call.index_deinterleave = True
        elif self.shares_choice:  # evenly spread
            spread = torch.arange(self.top_k) * max(step.context, self.top_k) // self.top_k
            call.selected = spread.where(spread < step.context, -1).int().repeat(step.batch, 1)
        return call

    def front(self, step: Step) -> Workload:
        if step.unfused:
            raise ValueError("latent attention is launched as one kernel, and not priced unfused")
        contract = MLA_BLOCK if step.tp > 1 else MLA_FRONT
        call = self.call(contract, step)
        seen = step.batch * min(step.context, self.top_k or step.context)
        each = call.kv_up.values.nbytes // (self.plain_dim + self.value_dim)
        row = (self.kv_rank + self.rope_dim) * call.hidden.itemsize
        index = "index_q", "index_k", "index_head"
        stage_bytes = {
            "prolog": bytes_of(call, "q_down", "q_up", "kv_down", *index),
            "indexer": step.batch * step.context * self.index_dim * call.hidden.itemsize,
            "attention": each * self.plain_dim + seen * row,
            "values": each * self.value_dim,
            "output": bytes_of(call, "o"),
        }
        kernels = [kernel_for(contract, call)]
        if self.shares_choice:
            choosing = self.call(LIGHTNING_INDEXER, step)
            kernels.insert(0, kernel_for(LIGHTNING_INDEXER, choosing))
            stage_bytes["prolog"] += bytes_of(choosing, *index) + stage_bytes.pop("indexer")
        return Workload(
            kernels,
            {name: size for name, size in stage_bytes.items() if size},
            self.layers,
            self.vocab * call.hidden[0].nbytes // step.tp,
            (_WITH_INDEXER,) * self.shares_choice,
        )

    def workload(self, step: Step) -> Workload:
        step.require_one_token()
        if step.tp == 1 and self.mixture.needs_ranks:
            front = self.front(step)
            return front._replace(notes=(_FRONT_ALONE, *front.notes), whole=False)
        return self.mixture.after(self.front(step), self.heads * self.value_dim, step)


_V3 = Mla(Mixture(7168, 256, 8, 2048, 2048, (4, 8)), 61, 129280, 128, 1536, 512, 128, 64, 128)
PRESETS = {
    "deepseek-v3": _V3,
    "deepseek-v3.2": replace(_V3, index_heads=64, index_dim=128, top_k=2048),
}


def from_config(config: Any) -> Mla:
    """This is one of the layers that have experts."""
    is_v2 = config.model_type == "deepseek_v2"
    return Mla(
        mixture_of(config),
        config.num_hidden_layers,
        config.vocab_size,
        config.num_attention_heads,
        config.q_lora_rank or 0,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
        getattr(config, "index_n_heads", 0),
        getattr(config, "index_head_dim", 0),
        getattr(config, "index_topk", 0),
        deinterleave=not is_v2 and bool(getattr(config, "rope_interleave", True)),
        interleaved=is_v2,
        shares_choice=config.model_type == "glm_moe_dsa",
    )
