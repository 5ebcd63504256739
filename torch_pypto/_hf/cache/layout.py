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


class StateSpec(NamedTuple):
    """A cache argument that has one item for a sequence, however long that is."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class LayerLayout:
    """`window` is set where the layer keeps no more than that of its keys.

    A recurrent layer has `states` in place of `specs`. `rank` says whose heads it keeps, where
    those are split.
    """

    specs: tuple[CacheSpec, ...]
    dtype: torch.dtype
    device: torch.device
    window: int = 0
    states: tuple[StateSpec, ...] = ()
    rank: int = 0

    def __str__(self) -> str:
        parts = [
            f"{x.heads or 1} x {x.width}" + f" per {x.rate}" * (x.rate > 1) for x in self.specs
        ]
        parts += [f"a state of {' x '.join(map(str, x.shape))}" for x in self.states]
        window, rank = f", in a window of {self.window}", f", for rank {self.rank}"
        ending = window * bool(self.window) + rank * bool(self.rank)
        return f"{' and '.join(parts)} in {self.dtype}{ending}"

    @property
    def paged(self) -> list[CacheSpec]:
        return [spec for spec in self.specs if not spec.history]

    @property
    def rings(self) -> list[CacheSpec]:
        return [spec for spec in self.specs if spec.history]

    @property
    def is_keys_and_values(self) -> bool:
        return len(self.specs) == 2 and not self.window

    @property
    def needs_pages(self) -> bool:
        """Whether the ops can write it in none of transformers' own cache layers."""
        return not self.is_keys_and_values and not self.states


Layout = tuple[LayerLayout, ...]
