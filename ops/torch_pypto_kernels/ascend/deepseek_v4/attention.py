"""Attention of all heads to a token's window and to compressed entries, with a sink for each head.

`t.window_rows` is int32 [tokens, n]: the window's rows of `latent_cache`, the latest first.
`t.window_bias` is the mask at those positions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from ..pieces import tiles
from ..pieces.paged_rows import gather
from ..pieces.rowwise import round_like, widen
from ..pieces.softmax import Softmax
from ..pieces.tensors import Columns, Rows, Scalar, Tensors, columns_of, least, most, reshaped
from . import stream_tiles
from .rope import PartialRope
from .spec import V4Spec


class HeadRows(NamedTuple):
    """Is written a token at a time, and read by products that take some heads of many tokens.

    A product's operand has a row stride of `MOST_DEPTH` at most. So the heads are kept in `parts`,
    and the memory is [parts, tokens, heads / parts, width].
    """

    memory: Tensor  # [tokens * heads, width]
    heads: int
    parts: int

    def pieces(self, token: Scalar, x: Tensor) -> Iterator[tuple[Tensor, Scalar]]:
        """The parts of a token's [heads, width], each with its first row in `memory`."""
        per_part, tokens = self.heads // self.parts, self.memory.shape[0] // self.heads
        for part in range(self.parts):
            piece = x if self.parts == 1 else Rows(part * per_part, per_part).of(x)
            yield piece, (token + part * tokens if part else token) * per_part

    def store(self, token: Scalar, x: Tensor) -> None:
        for piece, row in self.pieces(token, round_like(x, self.memory)):
            pypto.assemble(piece, [row, 0], self.memory)

    def by_token(self, name: str) -> Columns:
        """After a barrier. Gives columns as of [tokens, heads * width]."""
        tokens = self.memory.shape[0] // self.heads
        width = self.heads // self.parts * self.memory.shape[1]
        flat = reshaped(self.memory, [tokens * self.parts, width], name, barrier=True)

        def columns(rows: Rows, first: int, count: int) -> Tensor:
            part, column = divmod(first, width)
            row = rows.first + part * tokens if part else rows.first
            return columns_of(flat, Rows(row, rows.size), column, count)

        return columns


class Entries(NamedTuple):
    """A token attends to the first of `rows`: one for each closed group, and `limit` at most."""

    rows: Tensor  # int32 [tokens or sequences, a whole number of chunks]
    by_token: bool
    limit: Scalar
    chunk: int


class _KvChunk(NamedTuple):
    """The rows of `cache` that `size` columns of `rows` name from `corner`. Only `live` count."""

    cache: Tensor
    rows: Tensor
    corner: list[Scalar]
    size: int
    live: Scalar
    bias: Tensor | None = None  # beside `rows`

    def of(self, x: Tensor) -> Tensor:
        return pypto.view(x, [1, self.size], self.corner, valid_shape=[1, self.live])


def _window(t: Tensors, spec: V4Spec, token: Scalar) -> _KvChunk:
    size, live = t.window_rows.shape[1], least(most(t.lengths[token, 0], 1), spec.window)
    return _KvChunk(t.latent_cache, t.window_rows, [token, 0], size, live, t.window_bias)


def _count(t: Tensors, entries: Entries, token: Scalar) -> Scalar:
    return least(t.closed[token, 0], entries.limit)


def _entries_from(t: Tensors, entries: Entries, token: Scalar, first: Scalar) -> _KvChunk:
    corner = [token if entries.by_token else t.sequences[token, 0], first]
    live = least(_count(t, entries, token) - first, entries.chunk)
    return _KvChunk(t.entry_cache, entries.rows, corner, entries.chunk, live)


def _absorb(
    t: Tensors, spec: V4Spec, query: Tensor, chunk: _KvChunk, softmax: Softmax, first: bool
) -> None:
    """Each product gathers its own operand, so it waits for no copy of the rows."""
    (heads, width), rows = query.shape, chunk.of(chunk.rows)

    def mix(weights: Tensor) -> Tensor:
        weights = round_like(weights, chunk.cache)
        pypto.set_pass_options(sg_set_scope=-1)
        stream_tiles.for_values(spec.rows, heads, width)
        return pypto.matmul(weights, gather(t, chunk.cache, rows, False), DT_FP32)

    stream_tiles.for_keys(heads, width)
    scores = pypto.matmul(query, gather(t, chunk.cache, rows, True), DT_FP32, b_trans=True)
    tiles.for_scores(heads, chunk.size)
    # Without the view, PyPTO would add the product to the softmax's task.
    pypto.set_pass_options(sg_set_scope=1)
    scores = pypto.view(scores, scores.shape, [0, 0], valid_shape=[heads, chunk.live])
    scores *= spec.scale
    softmax.absorb(scores if chunk.bias is None else scores + chunk.of(chunk.bias), mix, first)


def _store(t: Tensors, softmax: Softmax, token: Scalar, attended: HeadRows) -> None:
    """A sink takes its share of the weight and adds nothing. The values' RoPE is undone."""
    total = softmax.total + pypto.exp(widen(t.sinks) - softmax.peak)
    mixed = softmax.sums / pypto.maximum(total, 0.5)
    for piece, row in attended.pieces(token, mixed):
        PartialRope.of(t, Rows(token, 1)).store(piece, row, 0, attended.memory, back=True)


def attend(
    t: Tensors, spec: V4Spec, query: Tensor, entries: Entries | None, attended: HeadRows
) -> None:
    """query: [tokens * heads, width]

    The first turn takes the window, and each later one a chunk of entries. A barrier must lie
    between this and the writes to the caches.
    """
    tokens, width = t.lengths.shape[0], query.shape[1]
    for token in pypto.loop(tokens, name="attention", idx_name="token"):
        sees, turns = least(most(t.lengths[token, 0], 0), 1), 1
        if entries is not None:
            turns += (_count(t, entries, token) + entries.chunk - 1) // entries.chunk
        softmax = Softmax(spec.heads, spec.heads, width)
        for turn in pypto.loop(sees * turns, name="context", idx_name="context"):
            first = entries is None or bool(pypto.cond(pypto.is_loop_begin(turn)))
            last = entries is None or bool(pypto.cond(pypto.is_loop_end(turn)))
            pypto.set_semantic_label("attention")
            if first or entries is None:
                chunk = _window(t, spec, token)
            else:
                chunk = _entries_from(t, entries, token, (turn - 1) * entries.chunk)
            _absorb(t, spec, Rows(token, 1).times(spec.heads).of(query), chunk, softmax, first)
            if last:
                _store(t, softmax, token, attended)
        for _ in pypto.loop(1 - sees, name="nothing_seen", idx_name="nothing_seen"):
            tiles.for_columns(spec.heads, width)
            attended.store(token, pypto.full([spec.heads, width], 0.0, DT_FP32))
