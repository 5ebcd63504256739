"""What a cache keeps for each layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


class CacheSpec(NamedTuple):
    """A cache argument: what it keeps for every `rate` tokens.

    With a `history`, only that many of the latest tokens are needed, and it lies in a ring.
    """

    name: str
    heads: int | None  # None if the argument has no such axis
    width: int
    rate: int = 1
    history: int = 0


@dataclass(frozen=True)
class LayerLayout:
    """`window` is set where the layer keeps no more than that of its keys."""

    specs: tuple[CacheSpec, ...]
    dtype: torch.dtype
    device: torch.device
    window: int = 0

    @property
    def paged(self) -> list[CacheSpec]:
        return [spec for spec in self.specs if not spec.history]

    @property
    def rings(self) -> list[CacheSpec]:
        return [spec for spec in self.specs if spec.history]

    @property
    def is_keys_and_values(self) -> bool:
        """Whether it keeps just what transformers' plain cache layers do."""
        return len(self.specs) == 2 and not self.window


Layout = tuple[LayerLayout, ...]
