"""Qwen3.5 and Qwen3-Next, whose layers have Gated DeltaNet or gated attention."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...._executors.ascend.pypto.cost_model import kernel_for
from ...._ops.contract import Contract
from ...._ops.families.gated_delta import DELTA_FRONT, DELTA_INPUTS, DELTA_LAYER, DELTA_OUTPUT
from ...._ops.families.gqa import MLP_BLOCK, OUTPUT_MLP
from ...._ops.operands import Operands
from ...._ops.samples.gated_delta import DeltaWidths
from ...._ops.samples.gqa import Widths
from ..workload import Step, Workload, bytes_of
from . import gqa, moe

_GATHERS = (
    "Each rank runs the whole delta rule. In place of its all-reduce, such a layer gathers twice."
)


@dataclass(frozen=True)
class Hybrid:
    """`attention` has the MLP too, and counts its own layers."""

    attention: gqa.Gqa
    delta: DeltaWidths
    delta_layers: int
    mixture: moe.Mixture | None = None
    packed: bool = False

    def call(self, contract: Contract, step: Step) -> Operands:
        """Each sequence writes another slot than it reads."""
        w, sizes = self.delta, self.delta.sizes(self.packed)
        for name in ("qkv", "z", "b", "a"):
            sizes[f"in_{name}_width"] = step.share(sizes[f"in_{name}_width"], f"in_proj_{name}")
        if contract is DELTA_OUTPUT:
            sizes["hidden"] = step.share(w.hidden, "hidden_size")
        slots = torch.arange(2 * step.batch, dtype=torch.int32)
        return step.call(
            contract,
            sizes | {"state_slots": len(slots)},
            () if self.packed else ("in_z_weight", "in_a_weight"),
            states_from=slots[: step.batch],
            states_to=slots[step.batch :, None],
            packed=self.packed,
            zero_centered=True,
        )

    def _delta_layer(self, step: Step) -> Workload:
        is_whole = self.mixture is None and not step.unfused
        contracts = [DELTA_LAYER if is_whole else DELTA_FRONT]
        contracts = [DELTA_INPUTS, DELTA_OUTPUT] if step.tp > 1 else contracts
        calls = [self.call(contract, step) for contract in contracts]
        states = calls[-1].conv_cache[0].nbytes + calls[-1].recurrent_cache[0].nbytes
        stage_bytes = {
            "inputs": bytes_of(calls[0], "in_qkv", "in_z", "in_b", "in_a"),
            "delta_rule": calls[-1].conv_kernel.nbytes + 2 * step.batch * states,
        }
        if output := bytes_of(calls[-1], "o"):
            stage_bytes["output"] = output
        kernels, head_bytes = [*map(kernel_for, contracts, calls)], self.attention.head_bytes(step)
        notes = (_GATHERS,) * (step.tp > 1)
        front = Workload(kernels, stage_bytes, self.delta_layers, head_bytes, notes)
        if self.mixture is not None:
            return self.mixture.after(front, self.delta.value_heads * self.delta.value_dim, step)
        if step.tp > 1:
            kernels.append(kernel_for(MLP_BLOCK, self.attention.call(MLP_BLOCK, step)))
        elif step.unfused:
            kernels.append(kernel_for(OUTPUT_MLP, rest := self.call(OUTPUT_MLP, step)))
            stage_bytes["output"] = bytes_of(rest, "o")
        return front._replace(stage_bytes=stage_bytes | self.attention.mlp_bytes(step))

    def workload(self, step: Step) -> Workload:
        attending = moe.Moe(self.attention, self.mixture) if self.mixture else self.attention
        if not self.delta_layers:
            return attending.workload(step)
        step.require_one_token()
        delta = self._delta_layer(step)
        if not self.attention.layers:
            return delta
        other = attending.workload(step)._replace(kind="attention")
        note = f"The model has {delta.layers} delta layers and {other.layers} with attention."
        return delta._replace(kind="delta", others=(other,), notes=(note, *delta.notes))


def _qwen3_5(
    widths: Widths, value_heads: int, layers: int, mixture: moe.Mixture | None = None
) -> Hybrid:
    attention = gqa.Gqa(widths, layers // 4, turned=0.25, gated=True)
    delta = DeltaWidths(widths.hidden, 16, value_heads, 128, 128, 4, widths.inner)
    return Hybrid(attention, delta, layers - attention.layers, mixture)


def _experts(hidden: int, experts: int, top_experts: int, inner: int) -> moe.Mixture:
    return moe.Mixture(hidden, experts, top_experts, inner, inner, gated=True, zero_centered=True)


_VOCAB = 248320
_27B = _qwen3_5(Widths(5120, 24, 4, 256, 17408, _VOCAB), 48, 64)
PRESETS = {
    "qwen3.5-27b": _27B,
    "qwen3.5-27b-delta": replace(_27B, attention=replace(_27B.attention, layers=0)),
    "qwen3.5-27b-attention": replace(_27B, delta_layers=0),
    "qwen3.5-35b-a3b": _qwen3_5(
        Widths(2048, 16, 2, 256, 0, _VOCAB), 32, 40, _experts(2048, 256, 8, 512)
    ),
    "qwen3.5-397b-a17b": _qwen3_5(
        Widths(4096, 32, 2, 256, 0, _VOCAB), 64, 60, _experts(4096, 512, 10, 1024)
    ),
}


def from_config(config: Any) -> Hybrid:
    """Where only some layers have experts, these are of those."""
    delta_layers = config.layer_types.count("linear_attention")
    attention = replace(
        gqa.from_config(config),
        layers=config.num_hidden_layers - delta_layers,
        turned=config.rope_parameters.get("partial_rotary_factor", 1.0),
        gated=True,
    )
    delta = DeltaWidths(
        config.hidden_size,
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        attention.widths.inner,
    )
    has_experts = getattr(config, "num_experts", 0) > 0
    mixture = replace(moe.mixture_of(config), zero_centered=True) if has_experts else None
    return Hybrid(attention, delta, delta_layers, mixture, config.model_type == "qwen3_next")
