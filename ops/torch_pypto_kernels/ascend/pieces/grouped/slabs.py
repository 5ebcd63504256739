"""A device loop over a weight's outputs, which bounds the memory and the time to compile."""

from collections.abc import Callable
from typing import NamedTuple

import pypto
from pypto import DT_FP16, Tensor

from .. import tiles
from ..rowwise import widen
from ..tensors import Scalar
from . import code_tiles
from .codes import Codes


class Slab(NamedTuple):
    codes: Codes
    first: Scalar
    size: int
    place: Scalar

    def part(self, first: int, most: int) -> "Slab":
        return self._replace(first=self.first + first, size=min(most, self.size - first))

    def of(self, x: Tensor, rest: list[int], last: int = 0) -> Tensor:
        """x: [stack, outputs, ...], from `last` on its last axis. `Weight.part` says why it is
        given a valid shape."""
        corner = [self.place, self.codes.first + self.first, *[0] * (len(rest) - 1), last]
        shape = [1, self.size, *rest]
        return pypto.view(x, shape, corner, valid_shape=shape)

    def planes(self, tile: code_tiles.Tile, first: int, count: int) -> list[Tensor]:
        """Of `count` bytes of each row."""
        tile.set()
        return self.codes.book.planes(
            pypto.cast(self.of(self.codes.values, [count], first), DT_FP16)
        )


def by_group(x: Tensor, tile: code_tiles.Tile) -> Tensor:
    """[..., n, width] -> fp32 [1, n, groups, group]. Each tile keeps its elements, since PyPTO
    may fail to split a reshape between tiles that overlap in part."""
    x = pypto.reshape(widen(x), [1, x.shape[-2], x.shape[-1] // tile.group, tile.group])
    tile.set_by_group()
    return x


def in_slabs(codes: Codes, step: int, barrier: bool, work: Callable[[Slab], None]) -> None:
    size = code_tiles.turn_outputs(codes, step)
    turns, rest = divmod(codes.outputs, size)
    for start, count, times in ((0, size, turns), (turns * size, rest, 1))[: 1 + bool(rest)]:
        tiles.for_whole_rows(codes.inputs)  # a view that outlives its function is copied
        first = barrier and not start
        for turn in pypto.loop(times, name="slab", idx_name="slab", submit_before_loop=first):
            work(Slab(codes, turn * count + start, count, codes.place()))
