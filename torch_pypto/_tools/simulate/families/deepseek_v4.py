"""DeepSeek V4, whose layers differ in what they attend to."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ...._executors.ascend.pypto.cost_model import kernel_for
from ...._ops.contract import Contract
from ...._ops.families.deepseek_v4 import (
    HYPER_ATTENTION,
    HYPER_MOE,
    HYPER_MOE_BLOCK,
    HYPER_WRITE,
    attention,
)
from ...._ops.operands import Operands
from ..workload import PAGE_SIZE, Step, Workload, bytes_of
from .moe import Mixture

_NAMES = {
    "sliding_attention": "sliding",
    "compressed_sparse_attention": "csa",
    "heavily_compressed_attention": "hca",
}
_GATHERS = "The cost model charges almost nothing for gathering rows of a cache."


class LayerType(NamedTuple):
    """A `rate` of 0 leaves out the compressor. With a `top_k`, groups overlap and are indexed."""

    name: str
    rate: int = 0
    top_k: int = 0


@dataclass(frozen=True)
class DeepseekV4:
    """`in_stages` prices the attention block of the only type stage by stage, and no experts."""

    mixture: Mixture
    types: tuple[LayerType, ...]
    heads: int = 64
    kv_rank: int = 512
    rope_dim: int = 64
    q_rank: int = 1024
    o_groups: int = 8
    o_rank: int = 8192
    index_heads: int = 64
    index_dim: int = 128
    window: int = 128
    streams: int = 4
    sinkhorn_steps: int = 20
    in_stages: bool = False

    def _call(
        self, contract: Contract, step: Step, sizes: dict[str, int], optional: str, **named: Any
    ) -> Operands:
        """The mixes are in fp32, as transformers loads them."""
        hidden, mixes = self.mixture.hidden, (2 + self.streams) * self.streams
        shapes = {"weight": [mixes, self.streams * hidden], "base": [mixes], "scale": [3]}
        named |= {f"mix_{n}": torch.empty(x, dtype=torch.float32) for n, x in shapes.items()}
        every = vars(self) | vars(self.mixture) | sizes
        return step.call(
            contract, every, optional.split(), sinkhorn_steps=self.sinkhorn_steps, **named
        )

    def _attention_call(self, kind: LayerType, step: Step) -> Operands:
        groups, width = 2 if kind.top_k else 1, self.heads * self.kv_rank
        sizes = {
            "q_input": self.q_rank,
            "q_up_width": width,
            "kv_down_width": self.kv_rank,
            "group_width": width // self.o_groups,
            "index_width": self.index_heads * self.index_dim,
            "rate": kind.rate,
            **dict.fromkeys(("state_pages", "entry_pages"), step.pages),
            "state_page_size": PAGE_SIZE,
            "entry_page_size": -(-PAGE_SIZE // max(kind.rate, 1)),
        }
        for prefix, entry in (("", self.kv_rank), ("index_", self.index_dim)):
            sizes[f"{prefix}pool_width"] = groups * entry
            sizes[f"2*{prefix}pool_width"] = 2 * groups * entry
        optional, named, indices = "", {}, step.indices()
        if kind.rate:
            optional = f"{attention.COMPRESSOR} entry_cos entry_sin "
            named = dict.fromkeys(("counts", "state_lengths"), indices["lengths"])
            named |= dict.fromkeys(("entry_table", "state_table"), indices["block_table"])
        optional += attention.INDEXER if kind.top_k else ""
        return self._call(
            HYPER_ATTENTION, step, sizes, optional, window=self.window, top_k=kind.top_k, **named
        )

    def _attention(self, kind: LayerType, step: Step) -> Workload:
        call = self._attention_call(kind, step)
        closed = step.context // kind.rate if kind.rate else 0
        closes = closed > 0 and step.context % kind.rate == 0
        widths = 2 * (self.kv_rank + self.index_dim) if kind.top_k else self.kv_rank
        pooled = closes * 2 * kind.rate * widths  # values and gates
        seen = min(step.context, self.window) + min(closed, kind.top_k or closed)
        compressors = "pool_kv", "pool_gate", "index_pool_kv", "index_pool_gate", "index_head"
        each = step.batch * call.streams.itemsize
        indexed = each * closed * self.index_dim if kind.top_k else 0
        stage_bytes = {
            "streams": bytes_of(call, "mix"),
            "prolog": bytes_of(call, "q_down", "kv_down", *compressors),
            "query": bytes_of(call, "q_up", "index_q") + each * pooled + indexed,
            "attention": each * seen * self.kv_rank,
            "groups": bytes_of(call, "o_down"),
            "output": bytes_of(call, "o_up"),
        }
        return Workload([kernel_for(HYPER_ATTENTION, call)], stage_bytes, 1, 0, (_GATHERS,), False)

    def _experts(self, step: Step) -> dict[str, Workload]:
        """Over ranks, the block's sum is written to the streams by a kernel of its own."""
        m = self.mixture
        held = step.share(m.experts, "the number of experts")
        read, contract = (
            min(step.batch * m.top_experts, held),
            HYPER_MOE_BLOCK if step.tp > 1 else HYPER_MOE,
        )
        inner = step.share(m.inner, "the shared expert's width")
        call = self._call(
            contract,
            step,
            {"held": read, "2*expert_inner": 2 * m.expert_inner, "inner": inner},
            "gate_weight up_weight down_weight choice_bias",
            top_experts=m.top_experts,
            scoring="sqrt_softplus",
            normalize=True,
            swiglu_limit=10.0,
        )
        size = bytes_of(call, "mix", "router", "experts_in", "experts_out", "gate", "up", "down")
        note = f"Routing is at its worst: the step reads {read} of the {held} experts held."
        found = {
            "experts": Workload([kernel_for(contract, call)], {"experts": size}, 1, 0, (note,))
        }
        if step.tp > 1:
            call = self._call(HYPER_WRITE, step, {}, "")
            size = bytes_of(call, "mix")
            found["write"] = Workload([kernel_for(HYPER_WRITE, call)], {"write": size}, 1, 0)
        return found

    def workload(self, step: Step) -> Workload:
        """Every rank has all of attention."""
        step.require_one_token()
        if step.unfused:
            raise ValueError("DeepSeek V4's blocks are each one kernel, and not priced unfused")
        blocks = {kind.name: self._attention(kind, step) for kind in self.types}
        if self.in_stages:
            (block,) = blocks.values()
            return block
        blocks |= self._experts(step)
        notes = "A layer is one of the attention blocks, and then the experts.", _GATHERS
        return Workload(
            [block.kernels[0] for block in blocks.values()],
            {name: sum(block.stage_bytes.values()) for name, block in blocks.items()},
            layers=1,
            head_bytes=0,
            notes=(*notes, *blocks["experts"].notes),
            whole=False,
            by_kernel=True,
        )


_FLASH = DeepseekV4(
    Mixture(4096, 256, 6, 2048, 2048),
    (LayerType("sliding"), LayerType("csa", 4, 512), LayerType("hca", 128)),
)
PRESETS = {
    "deepseek-v4": _FLASH,
    **{f"deepseek-v4-{x.name}": replace(_FLASH, types=(x,), in_stages=True) for x in _FLASH.types},
}


def from_config(config: Any) -> DeepseekV4:
    inner = config.moe_intermediate_size
    types = (
        LayerType(name, config.compress_rates.get(kind, 0), config.index_topk * (name == "csa"))
        for kind, name in _NAMES.items()
        if kind in config.layer_types
    )
    return DeepseekV4(
        Mixture(
            config.hidden_size, config.n_routed_experts, config.num_experts_per_tok, inner, inner
        ),
        tuple(types),
        heads=config.num_attention_heads,
        kv_rank=config.head_dim,
        rope_dim=config.qk_rope_head_dim,
        q_rank=config.q_lora_rank,
        o_groups=config.o_groups,
        o_rank=config.o_groups * config.o_lora_rank,
        index_heads=config.index_n_heads,
        index_dim=config.index_head_dim,
        window=config.sliding_window,
        streams=config.hc_mult,
        sinkhorn_steps=config.hc_sinkhorn_iters,
    )
