"""Reads and writes of the paged cache. No length or block id, however wrong, leaves its memory."""

from collections.abc import Iterator
from typing import NamedTuple

import pypto
from pypto import Tensor

from ..spec import CONTEXT_TILE, KernelSpec
from .pieces import as_rows_of
from .tensors import Scalar, Tensors, least, most


def write(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    """x: fp32, a token's keys or values in each row. A negative slot is skipped."""
    x = as_rows_of(x, cache)
    pypto.set_vec_tile_shapes(slots.shape[1], cache.shape[1])
    cache.move(pypto.scatter_update(cache, -2, slots, x))


class Stretch(NamedTuple):
    """Room for `size` consecutive positions of a sequence from `position`, of which `live` count.

    It is cut into equal pieces, each within a page. `rows` are where they start in the cache.
    """

    spec: KernelSpec
    turn: Scalar  # of the device loop
    position: Scalar
    size: int
    live: Scalar
    rows: list[Scalar]
    page_size: Scalar

    @property
    def piece(self) -> int:
        return self.size // len(self.rows)

    def of(self, cache: Tensor, kv_head: Scalar, kv_heads: int = 1) -> Tensor:
        """[size, kv_heads * head_dim]. Only a token-major cache has heads side by side."""
        width, each = kv_heads * self.spec.head_dim, self.piece

        def view(index: int) -> Tensor:
            row, live = self.rows[index], least(most(self.live - index * each, 0), each)
            if self.spec.head_major:
                start = [row + kv_head * self.page_size, 0]
            else:
                start = [row, kv_head * self.spec.head_dim]
            return pypto.view(cache, [each, width], start, valid_shape=[live, width])

        if len(self.rows) == 1:
            return view(0)
        # The passes remove this copy, and load each piece straight from its page.
        joined = pypto.tensor([self.size, width], cache.dtype, "joined")
        for index in range(len(self.rows)):
            pypto.assemble(view(index), [index * each, 0], joined)
        return pypto.view(joined, joined.shape, [0, 0], valid_shape=[self.live, width])


def visible(
    t: Tensors, spec: KernelSpec, shortest: Scalar, longest: Scalar
) -> tuple[Scalar, Scalar]:
    """The first position that tokens of these lengths see, and one past the last."""
    stop = least(most(longest, 0), t.block_table.shape[1] * t.page.shape[0])
    if t.mask is not None:
        stop = least(stop, t.mask.shape[1])
    return (most(least(shortest, stop) - spec.window, 0) if spec.window else 0), stop


def _page_row(t: Tensors, spec: KernelSpec, sequence: Scalar, position: Scalar) -> Scalar:
    """The row of the cache that holds a position, for KV head 0."""
    page_size = t.page.shape[0]
    page_rows = page_size * (spec.kv_heads if spec.head_major else 1)
    last_page = t.key_cache.shape[0] // page_rows - 1
    column = least(position // page_size, t.block_table.shape[1] - 1)
    page = least(most(t.block_table[sequence, column], 0), last_page)
    return page * page_rows + position % page_size


def _within_pages(
    t: Tensors, spec: KernelSpec, sequence: Scalar, start: Scalar, stop: Scalar, size: int
) -> Iterator[Stretch]:
    page_size = t.page.shape[0]
    per_page = (page_size + size - 1) // size

    def stretch_at(position: Scalar) -> Scalar:
        return position // page_size * per_page + position % page_size // size

    first = stretch_at(start) if spec.window else 0
    count = (stretch_at(most(stop - 1, 0)) + 1 - first) * least(stop, 1)
    for index in pypto.loop(count, name="context", idx_name="context"):
        base, part = (first + index) // per_page * page_size, (first + index) % per_page
        position = most(base + part * size, start)
        end = least(base + least((part + 1) * size, page_size), stop)
        rows = [_page_row(t, spec, sequence, position)]
        yield Stretch(spec, index, position, size, end - position, rows, page_size)


def _across_pages(
    t: Tensors, spec: KernelSpec, sequence: Scalar, start: Scalar, stop: Scalar, size: int
) -> Iterator[Stretch]:
    # Only a stretch's last piece may be short, so a window's first tile is a stretch by itself.
    first_end = (start // CONTEXT_TILE + 1) * CONTEXT_TILE if spec.window else size
    count = ((most(stop - first_end, 0) + size - 1) // size + 1) * least(stop, 1)
    for index in pypto.loop(count, name="context", idx_name="context"):
        end = index * size + first_end
        position = most(end - size, start)
        rows = [_page_row(t, spec, sequence, position + at) for at in range(0, size, CONTEXT_TILE)]
        live = least(end, stop) - position
        yield Stretch(spec, index, position, size, live, rows, t.page.shape[0])


def stretches(
    t: Tensors, spec: KernelSpec, sequence: Scalar, start: Scalar, stop: Scalar, size: int
) -> Iterator[Stretch]:
    """A device loop over positions [start, stop), `size` at a time where the pages allow."""
    walk = _across_pages if spec.whole_tiles else _within_pages
    return walk(t, spec, sequence, start, stop, size)
