"""A checkpoint has each expert's projections apart, where transformers' model stacks them."""

import re

import torch
from torch import nn

from .modules import QuantizedExperts
from .readers.files import State

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_OF_AN_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(?:gate|up|down)_proj")


def owner(projection: str) -> str | None:
    """The name of the stack that a checkpoint's projection belongs to."""
    match = _OF_AN_EXPERT.fullmatch(projection)
    return match[1] if match else None


def projections(name: str, count: int) -> list[str]:
    parts = [part for parts in _PARTS.values() for part in parts]
    return [f"{name}.{expert}.{part}" for expert in range(count) for part in parts]


def stack_scales(state: State, name: str, count: int) -> None:
    """The codes are left to transformers, which reads only those that a rank holds."""
    for stack, parts in _PARTS.items():
        scales = [
            torch.cat([state.pop(f"{name}.{expert}.{part}.weight_scale") for part in parts])
            for expert in range(count)
        ]
        state[f"{name}.{stack}_scale"] = torch.stack(scales)


def unstacked(model: nn.Module, state: State) -> State:
    """The model's tensors, with those of int8 experts under a checkpoint's names."""
    for name in (
        name for name, module in model.named_modules() if type(module) is QuantizedExperts
    ):
        for stack, parts in _PARTS.items():
            for suffix in ("", "_scale"):
                for expert, rows in enumerate(state.pop(f"{name}.{stack}{suffix}")):
                    for part, tensor in zip(parts, rows.chunk(len(parts)), strict=True):
                        state[f"{name}.{expert}.{part}.weight{suffix}"] = tensor
    return state
