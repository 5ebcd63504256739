"""A checkpoint has each expert's projections apart, where transformers' model stacks them."""

from torch import nn

from .modules import QuantizedExperts
from .readers.files import State

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def stacks(name: str, count: int) -> dict[str, list[list[str]]]:
    """For each stack and each expert, the projections whose rows it holds."""
    return {
        stack: [[f"{name}.{expert}.{part}" for part in parts] for expert in range(count)]
        for stack, parts in _PARTS.items()
    }


def projections(name: str, count: int) -> list[str]:
    parts = [part for parts in _PARTS.values() for part in parts]
    return [f"{name}.{expert}.{part}" for expert in range(count) for part in parts]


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
