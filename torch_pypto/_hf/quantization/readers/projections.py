"""What both formats share: int8 weights, and the small tensors that stand beside each."""

import torch
from torch import Tensor

from .files import State


def int8_projections(state: State) -> list[str]:
    weights = (name for name, tensor in state.items() if tensor.dtype == torch.int8)
    return [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]


def take(state: State, projection: str, part: str) -> Tensor:
    """Removes a tensor with one value, or one for each output. Returns it as [out, 1]."""
    name, outputs = f"{projection}.{part}", len(state[f"{projection}.weight"])
    if name not in state:
        raise ValueError(f"{projection}.weight is int8, and the checkpoint has no {name}")
    values = state.pop(name)
    if values.numel() not in (1, outputs):
        raise ValueError(
            f"{name} is {list(values.shape)}, and W8A8 has one for each of {outputs} outputs"
        )
    return values.reshape(-1, 1).expand(outputs, 1)


def set_scale(state: State, projection: str, scale: Tensor) -> None:
    if not scale.is_floating_point() or not scale.isfinite().all():
        raise ValueError(f"the scale of {projection}.weight is not all finite floats")
    state[f"{projection}.weight_scale"] = scale.float().contiguous()


def drop_zero_point(state: State, projection: str, part: str) -> None:
    if f"{projection}.{part}" in state and take(state, projection, part).any():
        raise ValueError(f"{projection}.{part} is not zero: asymmetric weights are not supported")


def drop(state: State, projection: str, *parts: str) -> None:
    for part in parts:
        state.pop(f"{projection}.{part}", None)
