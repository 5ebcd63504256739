"""Qwen3, Qwen2, Llama and Mistral."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...._executors.ascend.buckets import bucket
from ...._executors.ascend.pypto.cost_model import kernel_for
from ...._ops.contract import Contract
from ...._ops.families.gqa import (
    ATTENTION_BLOCK,
    ATTENTION_FRONT,
    DECODE_LAYER,
    MLP_BLOCK,
    OUTPUT_MLP,
    PAGED_ATTENTION,
    PREFILL_LAYER,
    QKV_ROPE_CACHE,
)
from ...._ops.operands import Operands
from ...._ops.samples.gqa import Widths
from ..workload import Step, Workload, bytes_of, products_of

_BLOCKS = (ATTENTION_BLOCK, MLP_BLOCK)
_STAGES = {"qkv": ("q", "k", "v"), "output": ("o",), "gate_up": ("gate", "up"), "down": ("down",)}


@dataclass(frozen=True)
class Gqa:
    widths: Widths
    layers: int
    optional: tuple[str, ...] = ("q_norm", "k_norm")  # the ops' arguments that it has
    window: int = 0
    turned: float = 1.0  # the part of a head that RoPE turns
    gated: bool = False  # as Qwen3.5's is, with norms by 1 + weight

    def call(self, contract: Contract, step: Step) -> Operands:
        w = self.widths
        heads = step.share(w.heads, "num_attention_heads")
        kv_heads = step.share(w.kv_heads, "num_key_value_heads")
        sizes = vars(w) | {
            "heads": heads,
            "kv_heads": kv_heads,
            "inner": step.share(w.inner, "intermediate_size"),
            "outputs": w.inner,
            "rope_dim": int(w.head_dim * self.turned),
            "q_rows": heads * w.head_dim * (1 + self.gated),
            "q_width": heads * w.head_dim,
            "kv_width": kv_heads * w.head_dim,
        }
        scalars = {"window": self.window, "q_gated": self.gated, "zero_centered": self.gated}
        return step.call(contract, sizes, (*self.optional, "final_norm"), **scalars)

    def front(self, contracts: Sequence[Contract], step: Step) -> Workload:
        """Kernels that start with the layer, and the stages up to the output projection."""
        calls = [self.call(contract, step) for contract in contracts]
        seen = step.batch * min(step.context, self.window or step.context)
        stage_bytes = {
            "qkv": bytes_of(calls[0], "q", "k", "v"),
            "attention": 2 * seen * calls[0].key_cache[0, 0].nbytes,
        }
        if output := sum(bytes_of(call, "o") for call in calls):
            stage_bytes["output"] = output
        kernels = list(map(kernel_for, contracts, calls))
        return Workload(kernels, stage_bytes, self.layers, self.head_bytes(step))

    def mlp_bytes(self, step: Step) -> dict[str, int]:
        call = self.call(MLP_BLOCK, step)
        return {"gate_up": bytes_of(call, "gate", "up"), "down": bytes_of(call, "down")}

    def head_bytes(self, step: Step) -> int:
        return 2 * self.widths.vocab * self.widths.hidden // step.tp

    def workload(self, step: Step) -> Workload:
        stages = (ATTENTION_FRONT,) if self.gated else (QKV_ROPE_CACHE, PAGED_ATTENTION)
        apart = (*stages, OUTPUT_MLP)
        layer = PREFILL_LAYER if step.tokens > 1 else DECODE_LAYER
        contracts = _BLOCKS if step.tp > 1 else apart if step.unfused else (layer,)
        front, call = self.front(contracts, step), self.call(layer, step)
        sizes = front.stage_bytes | self.mlp_bytes(step)
        products = {name: products_of(call, *each) for name, each in _STAGES.items()}
        if step.rows > bucket(step.rows):  # each chunk of tokens goes through these in turn
            names = ("gate_up", "down") if step.tp > 1 else ("output", "gate_up", "down")
            for figures in (sizes, products):
                figures["mlp"] = sum(map(figures.pop, names))
        return front._replace(stage_bytes=sizes, stage_products=products if step.tokens > 1 else {})


PRESETS = {
    name: Gqa(Widths(hidden, heads, 8, 128, inner, 151936), layers)
    for name, hidden, heads, inner, layers in (
        ("qwen3-0.6b", 1024, 16, 3072, 28),
        ("qwen3-1.7b", 2048, 16, 6144, 28),
        ("qwen3-4b", 2560, 32, 9728, 36),
        ("qwen3-8b", 4096, 32, 12288, 36),
        ("qwen3-14b", 5120, 40, 17408, 40),
        ("qwen3-32b", 5120, 64, 25600, 64),
    )
}


def from_config(config: Any) -> Gqa:
    """Where only some layers slide, this is one of the others."""
    heads = config.num_attention_heads
    widths = Widths(
        config.hidden_size,
        heads,
        config.num_key_value_heads,
        getattr(config, "head_dim", None) or config.hidden_size // heads,
        getattr(config, "intermediate_size", 0),
        config.vocab_size,
    )
    kind, has_biases = config.model_type, getattr(config, "attention_bias", False)
    has_biases |= getattr(config, "qkv_bias", kind == "qwen2")
    biased = ["q", "k", "v"] if has_biases else []
    biased += ["o"] if has_biases and not kind.startswith(("qwen2", "glm4")) else []
    biased += ["gate", "up", "down"] if getattr(config, "mlp_bias", False) else []
    norms = ("q_norm", "k_norm") if getattr(config, "use_qk_norm", "qwen3" in kind) else ()
    slides = set(getattr(config, "layer_types", None) or ()) == {"sliding_attention"}
    window = config.sliding_window if slides or kind == "mistral" else None
    optional = (*norms, *(f"{name}_bias" for name in biased))
    turned = config.rope_parameters["partial_rotary_factor"] if kind == "glm4_moe" else 1.0
    return Gqa(widths, config.num_hidden_layers, optional, window or 0, turned)
