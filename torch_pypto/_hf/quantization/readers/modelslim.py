"""Reads the W8A8 checkpoints of Ascend's msModelSlim."""

from pathlib import Path
from typing import Any

import torch

from . import projections
from .files import State, read_tensors

DESCRIPTION = "quant_model_description.json"
DESCRIPTIONS = "quant_model_description*.json"  # earlier versions add the scheme to each name
_INT8_LABELS = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX")
_STATIC_PARTS = ("input_scale", "input_offset", "deq_scale", "quant_bias")


def _labels(description: dict[str, Any]) -> dict[str, Any]:
    """The entries that are about a tensor. The rest are about the whole checkpoint."""
    return {name: label for name, label in description.items() if "." in name}


def unsupported(description: dict[str, Any]) -> str | None:
    """The first label that is neither float nor W8A8."""
    for name, label in _labels(description).items():
        if label not in ("FLOAT", *_INT8_LABELS):
            return f"{label} ({name})"
    return None


def _read_static(state: State, name: str) -> None:
    """Takes the activations' static scale and offset back out of `deq_scale` and `quant_bias`."""
    input_scale, offset, product, int_bias = (
        projections.take(state, name, part) for part in _STATIC_PARTS
    )
    if product.dtype == torch.int64:  # an fp16 model's, with the bits of an fp32 in the low half
        product = product.to(torch.int32).view(torch.float32)
    # Where the weight's own scale is stored too, it has not been rounded in a product.
    is_stored = f"{name}.weight_scale" in state
    scale = projections.take(state, name, "weight_scale") if is_stored else product / input_scale
    projections.set_scale(state, name, scale)
    if f"{name}.bias" not in state:
        sums = state[f"{name}.weight"].sum(1, keepdim=True, dtype=torch.int32)
        steps = int_bias + sums * offset.double()
        if steps.abs().max() > 1:  # less is what rounding left
            state[f"{name}.bias"] = (steps * product).float().flatten()


def read(folder: Path, description: dict[str, Any]) -> State:
    state, labels = read_tensors(folder, "quant_model_weight*", "model"), _labels(description)
    for name in list(state):
        if name.endswith((".module.weight", ".module.bias")):  # a norm's, stored a second time
            state.setdefault(name.replace(".module.", "."), state.pop(name))
    for name in projections.int8_projections(state):
        if (label := labels.get(f"{name}.weight")) not in _INT8_LABELS:
            raise ValueError(f"{name}.weight is int8, and its label in the description is {label}")
        projections.drop_zero_point(state, name, "weight_offset")
        if label == "W8A8_DYNAMIC":
            projections.set_scale(state, name, projections.take(state, name, "weight_scale"))
        else:
            _read_static(state, name)
    return state
