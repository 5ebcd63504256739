"""Qwen3, Qwen2 and Llama."""

from dataclasses import dataclass
from typing import Any

import torch

from .._contracts.contract import Contract
from .._contracts.dense import DECODE_LAYER, OUTPUT_MLP, PAGED_ATTENTION, QKV_ROPE_CACHE
from .._contracts.operands import SPECS, Kind, Operands
from .._contracts.samples import Widths
from .._pypto.cost_model import kernel_for
from .workload import PAGE_SIZE, Step, Workload

MODEL_TYPES = ("llama", "qwen2", "qwen3")

_STAGES = (QKV_ROPE_CACHE, PAGED_ATTENTION, OUTPUT_MLP)


@dataclass(frozen=True)
class Dense:
    widths: Widths
    layers: int
    optional: tuple[str, ...] = ("q_norm", "k_norm")  # the ops' arguments that it has
    window: int = 0

    def call(self, contract: Contract, step: Step) -> Operands:
        """Its floats are never touched, and so take no memory."""
        widths = self.widths
        sizes = vars(widths) | {
            "1": 1,
            "tokens": step.batch,
            "outputs": widths.inner,
            "rope_dim": widths.head_dim,
            "q_width": widths.heads * widths.head_dim,
            "kv_width": widths.kv_heads * widths.head_dim,
            "pages": step.pages,
            "page_size": PAGE_SIZE,
        }
        named: dict[str, Any] = {"window": self.window, **step.indices()}
        if "query_starts" in contract.required:
            named["query_starts"] = torch.arange(step.batch + 1, dtype=torch.int32)
        scales = [name for name in contract.names if step.int8 and name.endswith("_weight_scale")]
        names = (*contract.required.split(), *self.optional, "final_norm", *scales)
        for name in (name for name in names if name not in named):
            dtype = torch.float32 if SPECS[name].kind is Kind.FLOAT32 else torch.bfloat16
            dtype = torch.int8 if f"{name}_scale" in names else dtype
            named[name] = torch.empty([sizes[a] for a in SPECS[name].axes.split()], dtype=dtype)
        return contract.bind(contract.positional(named))

    def workload(self, step: Step) -> Workload:
        contracts = _STAGES if step.unfused else (DECODE_LAYER,)
        kernels = [kernel_for(contract, self.call(contract, step)) for contract in contracts]
        call = self.call(DECODE_LAYER, step)
        seen = step.batch * min(step.context, self.window or step.context)
        stage_bytes = {
            "qkv": call.q_weight.nbytes + call.k_weight.nbytes + call.v_weight.nbytes,
            "attention": 2 * seen * call.key_cache[0, 0].nbytes,
            "output": call.o_weight.nbytes,
            "gate_up": call.gate_weight.nbytes + call.up_weight.nbytes,
            "down": call.down_weight.nbytes,
        }
        head_bytes = self.widths.vocab * call.hidden[0].nbytes
        return Workload(kernels, stage_bytes, self.layers, head_bytes)


PRESETS = {
    name: Dense(Widths(hidden, heads, 8, 128, inner, 151936), layers)
    for name, hidden, heads, inner, layers in (
        ("qwen3-0.6b", 1024, 16, 3072, 28),
        ("qwen3-1.7b", 2048, 16, 6144, 28),
        ("qwen3-4b", 2560, 32, 9728, 36),
        ("qwen3-8b", 4096, 32, 12288, 36),
        ("qwen3-14b", 5120, 40, 17408, 40),
        ("qwen3-32b", 5120, 64, 25600, 64),
    )
}


def from_config(config: Any) -> Dense:
    """Where only some layers slide, this is one of the others."""
    heads = config.num_attention_heads
    widths = Widths(
        config.hidden_size,
        heads,
        config.num_key_value_heads,
        getattr(config, "head_dim", None) or config.hidden_size // heads,
        config.intermediate_size,
        config.vocab_size,
    )
    biased = ["q", "k", "v"] if config.model_type == "qwen2" else []
    biased += ["q", "k", "v", "o"] if getattr(config, "attention_bias", False) else []
    biased += ["gate", "up", "down"] if getattr(config, "mlp_bias", False) else []
    norms = ("q_norm", "k_norm") if config.model_type == "qwen3" else ()
    slides = set(getattr(config, "layer_types", None) or ()) == {"sliding_attention"}
    optional = (*norms, *(f"{name}_bias" for name in biased))
    return Dense(widths, config.num_hidden_layers, optional, config.sliding_window if slides else 0)
