"""Qwen3-MoE."""

from dataclasses import dataclass, replace
from typing import Any

from ...._ops.families.gqa import ATTENTION_BLOCK, PAGED_ATTENTION, QKV_ROPE_CACHE
from ...._ops.samples.gqa import Widths
from ..workload import Step, Workload
from . import gqa
from .moe import Mixture

MODEL_TYPES = ("qwen3_moe",)


@dataclass(frozen=True)
class QwenMoe:
    attention: gqa.Dense
    mixture: Mixture

    def workload(self, step: Step) -> Workload:
        contracts = (ATTENTION_BLOCK,) if step.tp > 1 else (QKV_ROPE_CACHE, PAGED_ATTENTION)
        widths = self.attention.widths
        front = self.attention.front(contracts, step)
        return self.mixture.after(front, widths.heads * widths.head_dim, step)


PRESETS = {
    name: QwenMoe(
        gqa.Dense(Widths(hidden, heads, 4, 128, 0, 151936), layers),
        Mixture(hidden, 128, 8, inner),
    )
    for name, hidden, heads, inner, layers in (
        ("qwen3-30b-a3b", 2048, 32, 768, 48),
        ("qwen3-235b-a22b", 4096, 64, 1536, 94),
    )
}


def from_config(config: Any) -> QwenMoe:
    """Where only some layers have experts, this is one of those."""
    layer = gqa.from_config(config)
    attention = replace(layer, optional=("q_norm", "k_norm", *layer.optional))
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return QwenMoe(attention, Mixture(config.hidden_size, *sizes))
