"""transformers' cache layer for a recurrent state, which counts its tokens in a tensor."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from .layout import LayerLayout, StateSpec

LAYER: Any = getattr(cache_utils, "LinearAttentionLayer", None)
UPDATES = "update_conv_state", "update_recurrent_state", "increase_count"
# What a model's recurrent layer calls on its cache.
METHODS = (
    *UPDATES,
    *("get_conv_state", "get_recurrent_state", "is_recording_past", "get_recurrent_states_to_keep"),
)


def tensors(layer: Any) -> list[Tensor]:
    """The convolution's latest inputs, and the state."""
    return [layer.conv_states[0], layer.recurrent_states[0]]


def layout_of(layer: Any) -> LayerLayout | None:
    """None unless it holds one state for each sequence, and none of the past."""
    inputs, state = tensors(layer)
    if layer.number_of_states != 1 or inputs is None or state is None:
        return None
    has_past = layer.record_past and layer.recurrent_states_history[0]
    if has_past or inputs.shape[-1] != layer.conv_kernel_size[0] or inputs.device != state.device:
        return None
    specs = tuple(StateSpec("", tuple(x.shape[1:]), x.dtype) for x in (inputs, state))
    return LayerLayout((), inputs.dtype, inputs.device, states=specs)


def fits(layer: Any, layout: LayerLayout) -> bool:
    """Whether the ops can write its tensors where they lie."""
    return all(
        x is not None and (x.shape[1:], x.dtype, x.device) == (shape, dtype, layout.device)
        for x, (_, shape, dtype) in zip(tensors(layer), layout.states, strict=True)
    )


def zeros(layout: LayerLayout, batch: int) -> list[Tensor]:
    return [
        torch.zeros(batch, *x.shape, dtype=x.dtype, device=layout.device) for x in layout.states
    ]


def count(layer: Any, tokens: int) -> None:
    """Its tensors now hold the state after that many more tokens."""
    layer.has_previous_state[0] = True
    layer.cumulative_length_linear.add_(tokens)


def holding(states: Sequence[Sequence[Tensor]], tokens: int) -> Any:
    """A layer with the last of `states`, which follow each other a token apart."""
    layer, (inputs, state) = LAYER(), states[-1]
    layer.lazy_initialization(inputs, state)
    count(layer, tokens)
    layer.recurrent_states[0].copy_(state)
    layer.conv_states[0] = torch.cat([states[0][0], *(x[..., -1:] for x, _ in states[1:])], -1)
    if len(states) > 1:
        layer.activate_past_recording()
        layer.recurrent_states_history[0] = [state for _, state in states[:-1]]
    return layer


def record(layer: Any, undoable: int) -> None:
    """`activate_past_recording`, without forgetting what the layer has recorded."""
    past = getattr(layer, "recurrent_states_history", None)
    layer.activate_past_recording(recurrent_states_to_keep=undoable)
    layer.recurrent_states_history = past or layer.recurrent_states_history


def snapshot(layer: Any) -> Any:
    """The layer as it is now. A step overwrites its tensors."""

    def own(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: own(each) for key, each in value.items()}
        return value.clone() if isinstance(value, Tensor) else copy.copy(value)

    other = copy.copy(layer)
    vars(other).update(own(vars(layer)))
    return other
