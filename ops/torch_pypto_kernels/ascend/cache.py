"""Reads and writes of the paged cache. No length or block id, however wrong, leaves its memory."""

from collections.abc import Iterator
from typing import NamedTuple

import pypto
from pypto import Tensor

from ..spec import KernelSpec
from .pieces import as_rows_of
from .tensors import Scalar, Tensors, least, most
from .tiles import CONTEXT_TILE


def write(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    """x: fp32, a token's keys or values in each row. A negative slot is skipped."""
    x = as_rows_of(x, cache)
    pypto.set_vec_tile_shapes(slots.shape[1], cache.shape[1])
    cache.move(pypto.scatter_update(cache, -2, slots, x))


class Stretch(NamedTuple):
    """`live` consecutive positions of a sequence, from `position`, that lie in one page."""

    spec: KernelSpec
    turn: Scalar  # of the device loop
    position: Scalar
    live: Scalar
    row: Scalar
    page_size: Scalar

    def of(self, cache: Tensor, kv_head: Scalar) -> Tensor:
        """[CONTEXT_TILE, head_dim]"""
        width = self.spec.head_dim
        if self.spec.head_major:
            start = [self.row + kv_head * self.page_size, 0]
        else:
            start = [self.row, kv_head * width]
        return pypto.view(cache, [CONTEXT_TILE, width], start, valid_shape=[self.live, width])


def visible(
    t: Tensors, spec: KernelSpec, shortest: Scalar, longest: Scalar
) -> tuple[Scalar, Scalar]:
    """The first position that tokens of these lengths see, and one past the last."""
    stop = least(most(longest, 0), t.block_table.shape[1] * t.page.shape[0])
    if t.mask is not None:
        stop = least(stop, t.mask.shape[1])
    return (most(least(shortest, stop) - spec.window, 0) if spec.window else 0), stop


def stretches(
    t: Tensors, spec: KernelSpec, sequence: Scalar, start: Scalar, stop: Scalar
) -> Iterator[Stretch]:
    """A device loop over positions [start, stop)."""
    page_size = t.page.shape[0]
    page_rows = page_size * (spec.kv_heads if spec.head_major else 1)
    last_page = t.key_cache.shape[0] // page_rows - 1
    per_page = (page_size + CONTEXT_TILE - 1) // CONTEXT_TILE

    def tile_at(position: Scalar) -> Scalar:
        return position // page_size * per_page + position % page_size // CONTEXT_TILE

    first = tile_at(start) if spec.window else 0
    count = (tile_at(most(stop - 1, 0)) + 1 - first) * least(stop, 1)
    for index in pypto.loop(count, name="context", idx_name="context"):
        column, part = (first + index) // per_page, (first + index) % per_page
        base = column * page_size
        position = most(base + part * CONTEXT_TILE, start)
        end = least(base + least((part + 1) * CONTEXT_TILE, page_size), stop)
        page = least(most(t.block_table[sequence, column], 0), last_page)
        row = page * page_rows + position - base
        yield Stretch(spec, index, position, end - position, row, page_size)
