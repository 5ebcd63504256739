"""What the ops of one step share on a device, so that it is worked out once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# The ops' arguments that say where a step's tokens are.
STEP_TENSORS = (
    *("cos", "sin", "slots", "block_table", "lengths", "query_starts", "mask"),
    *("states_from", "states_to", "token_mask"),
)


@dataclass(frozen=True, eq=False)
class Shared:
    """Goes with calls that take the same step tensors, none of which changes while it is in use.

    The first fields are what the host knows of those tensors without waiting for the device.
    """

    lengths: Tensor | None = None
    query_starts: Tensor | None = None
    mask_only_hides: bool = False  # it holds nothing but 0 and -inf
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, form: Hashable, make: Callable[[], T]) -> T:
        """`make()`, or what it gave an earlier call of the same `form`."""
        if form not in self._made:
            self._made[form] = make()
        return self._made[form]


class SharingArguments(tuple[Any, ...]):
    """An op's arguments, as a program hands them to an executor."""

    shared: Shared


def shared_by(args: tuple[Any, ...]) -> Shared:
    """A call that came through the dispatcher shares nothing."""
    return args.shared if isinstance(args, SharingArguments) else Shared()


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor that is on the host or there already, on `device`, with no sync."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor
    # From memory that is not pinned, torch_npu waits for the stream even with `non_blocking`.
    return tensor.pin_memory().to(device, non_blocking=True)
