"""Reads and writes of the paged cache. No length or block id, however wrong, leaves its memory.

A cache is [slots, kv_heads * head_dim], or [slots * kv_heads, head_dim] head-major. `t.slots` has
its rows: [tokens, 1], or [tokens, kv_heads]. `t.page` is [page_size], and only its shape is read.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pypto
from pypto import Tensor

from ..spec import CONTEXT_TILE, AttentionSpec
from .rowwise import as_rows_of
from .tensors import Scalar, Tensors, least, most


def write(cache: Tensor, slots: Tensor, x: Tensor) -> None:
    """x: fp32, a token's keys or values in each row. A negative slot is skipped."""
    x = as_rows_of(x, cache)
    pypto.set_vec_tile_shapes(slots.shape[1], cache.shape[1])
    cache.move(pypto.scatter_update(cache, -2, slots, x))


class KvChunk(NamedTuple):
    """Room for `size` consecutive positions of a sequence from `position`, of which `live` count.

    It is cut into equal pieces, each within a page. `rows` are where they start in the cache.
    """

    spec: AttentionSpec
    turn: Scalar  # of the device loop
    position: Scalar
    size: int
    live: Scalar
    rows: list[Scalar]
    page_size: Scalar

    @property
    def piece(self) -> int:
        return self.size // len(self.rows)

    def of(self, cache: Tensor, width: int, kv_head: Scalar = 0) -> Tensor:
        """[size, width], from a KV head on. Only a token-major cache has heads side by side."""
        piece = self.piece

        def view(index: int) -> Tensor:
            row, live = self.rows[index], least(most(self.live - index * piece, 0), piece)
            if self.spec.head_major:
                start = [row + kv_head * self.page_size, 0]
            else:
                start = [row, kv_head * self.spec.head_dim]
            return pypto.view(cache, [piece, width], start, valid_shape=[live, width])

        if len(self.rows) == 1:
            return view(0)
        # The passes remove this copy, and load each piece straight from its page.
        joined = pypto.tensor([self.size, width], cache.dtype, "joined")
        for index in range(len(self.rows)):
            pypto.assemble(view(index), [index * piece, 0], joined)
        return pypto.view(joined, joined.shape, [0, 0], valid_shape=[self.live, width])


def visible(
    t: Tensors, spec: AttentionSpec, shortest: Scalar, longest: Scalar
) -> tuple[Scalar, Scalar]:
    """The first position that tokens of these lengths see, and one past the last."""
    stop = least(most(longest, 0), t.block_table.shape[1] * t.page.shape[0])
    if t.mask is not None:
        stop = least(stop, t.mask.shape[1])
    return (most(least(shortest, stop) - spec.window, 0) if spec.window else 0), stop


class Pages(NamedTuple):
    """A sequence's, in `cache` and in any other cache that has the same pages."""

    t: Tensors
    spec: AttentionSpec
    cache: Tensor
    sequence: Scalar

    def row(self, position: Scalar) -> Scalar:
        """The row of the cache that holds a position, for KV head 0."""
        table, page_size = self.t.block_table, self.t.page.shape[0]
        page_rows = page_size * (self.spec.kv_heads if self.spec.head_major else 1)
        last_page = self.cache.shape[0] // page_rows - 1
        column = least(position // page_size, table.shape[1] - 1)
        page = least(most(table[self.sequence, column], 0), last_page)
        return page * page_rows + position % page_size


def _within_pages(pages: Pages, start: Scalar, stop: Scalar, size: int) -> Iterator[KvChunk]:
    spec, page_size = pages.spec, pages.t.page.shape[0]
    per_page = (page_size + size - 1) // size

    def chunk_at(position: Scalar) -> Scalar:
        return position // page_size * per_page + position % page_size // size

    first = chunk_at(start) if spec.window else 0
    count = (chunk_at(most(stop - 1, 0)) + 1 - first) * least(stop, 1)
    for index in pypto.loop(count, name="context", idx_name="context"):
        base, part = (first + index) // per_page * page_size, (first + index) % per_page
        position = most(base + part * size, start)
        end = least(base + least((part + 1) * size, page_size), stop)
        rows = [pages.row(position)]
        yield KvChunk(spec, index, position, size, end - position, rows, page_size)


def _across_pages(pages: Pages, start: Scalar, stop: Scalar, size: int) -> Iterator[KvChunk]:
    spec = pages.spec
    # Only a chunk's last piece may be short, so a window's first tile is a chunk by itself.
    first_end = (start // CONTEXT_TILE + 1) * CONTEXT_TILE if spec.window else size
    count = ((most(stop - first_end, 0) + size - 1) // size + 1) * least(stop, 1)
    for index in pypto.loop(count, name="context", idx_name="context"):
        end = index * size + first_end
        position = most(end - size, start)
        rows = [pages.row(position + at) for at in range(0, size, CONTEXT_TILE)]
        live = least(end, stop) - position
        yield KvChunk(spec, index, position, size, live, rows, pages.t.page.shape[0])


def kv_chunks(pages: Pages, start: Scalar, stop: Scalar, size: int) -> Iterator[KvChunk]:
    """A device loop over positions [start, stop), `size` at a time where the pages allow."""
    walk = _across_pages if pages.spec.whole_tiles else _within_pages
    return walk(pages, start, stop, size)
