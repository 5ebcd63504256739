"""What the layers of one step on a device share, so that it is worked out once.

A tensor's version cannot say whether it has changed: inference tensors have none, and a graph's
replay leaves it as it was. So nothing is kept outside `one_step`.
"""

import enum
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# The ops' arguments that are the same for every layer.
STEP_TENSORS = ("cos", "sin", "slots", "block_table", "lengths", "query_starts", "mask")


class Fact(enum.Enum):
    """What the host may know of a device tensor without reading it."""

    VALUES = enum.auto()
    ONLY_HIDES = enum.auto()  # a mask holds nothing but 0 and -inf


class _State(threading.local):
    # Each value is kept with its tensors, so that their ids stay theirs.
    found: dict[Hashable, tuple[Any, Sequence[Tensor | None]]] | None = None


_state = _State()


@contextmanager
def one_step() -> Iterator[None]:
    """Within it, nothing may write to a tensor that an op has taken as one of STEP_TENSORS."""
    before, _state.found = _state.found, {}
    try:
        yield
    finally:
        _state.found = before


def once(what: Hashable, tensors: Sequence[Tensor | None], make: Callable[[], T]) -> T:
    """`make()`, or what it gave earlier in this step for the same `what` and `tensors`."""
    if _state.found is None:
        return make()
    key = (what, *map(id, tensors))
    if key not in _state.found:
        _state.found[key] = make(), tensors
    return _state.found[key][0]


def tell(tensor: Tensor, fact: Fact, value: Any) -> Tensor:
    if _state.found is not None:
        _state.found[fact, id(tensor)] = value, [tensor]
    return tensor


def facts(tensor: Tensor) -> dict[Fact, Any]:
    found = _state.found or {}
    return {fact: found[fact, id(tensor)][0] for fact in Fact if (fact, id(tensor)) in found}


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on `device`, with no sync."""
    if device.type == "cpu":
        return tensor
    # From memory that is not pinned, torch_npu waits for the stream even with `non_blocking`.
    return tell(tensor.pin_memory().to(device, non_blocking=True), Fact.VALUES, tensor)


def values(tensor: Tensor) -> Tensor:
    """The tensor on the host. This waits for the device, unless `upload` made the tensor."""
    return once(Fact.VALUES, [tensor], tensor.cpu)
