"""Attention of all heads to the rows of a latent cache.

The key and value up-projections are applied to the query and to the result, so that attention reads
the cache as it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from ..pieces import cache, tiles
from ..pieces.adapters import adapted
from ..pieces.paged_rows import Selection, gather
from ..pieces.rowwise import round_like
from ..pieces.softmax import LOWEST, Softmax
from ..pieces.tensors import (
    Rows,
    Scalar,
    Tensors,
    after_earlier_work,
    chunks,
    columns_of,
    least,
    most,
    reshaped,
    side_by_side,
)
from ..spec import CONTEXT_TILE
from . import row_tiles
from .spec import MlaSpec


class _Query(NamedTuple):
    """One token's heads."""

    spec: MlaSpec
    query: Sequence[Tensor]  # [heads, width] for each cache of keys. The first holds the values too

    def scores(self, keys: Tensor, live: Scalar) -> Tensor:
        """keys: [n, all widths], of which `live` count. That must be known only at run time."""
        products = pypto.matmul(side_by_side(self.query), keys, DT_FP32, b_trans=True)
        row_tiles.for_softmax(self.spec.rows, self.spec.heads, keys.shape[0])
        # As in grouped-query attention, the weights must not wait for the running softmax.
        pypto.set_pass_options(sg_set_scope=1)
        # Without this view, or with one that it can remove, PyPTO puts the product in the softmax's
        # task, which no core can run.
        valid = [products.shape[0], live]
        return pypto.view(products, products.shape, [0, 0], valid_shape=valid) * self.spec.scale

    def for_keys(self) -> None:
        heads, width = self.query[0].shape
        tiles.for_scores(heads, width)
        row_tiles.for_row_keys(self.spec.rows, heads, width)

    def for_values(self) -> None:
        heads, width = self.query[0].shape
        pypto.set_pass_options(sg_set_scope=-1)
        tiles.for_columns(heads, width)
        row_tiles.for_row_values(self.spec.rows, heads, width)

    def attend(
        self, t: Tensors, caches: Sequence[Tensor], rows: Tensor, bias: Tensor, live: Scalar
    ) -> Tensor:
        """To a token's whole `Selection` at once: [heads, width], in the cache's dtype."""
        self.for_keys()
        keys = side_by_side([gather(t, cache, rows, True) for cache in caches], live)
        scores = self.scores(keys, live) + bias
        weights = pypto.exp(scores - pypto.maximum(pypto.amax(scores, -1, True), LOWEST))
        # The total is 0 if every row is hidden, and otherwise at least 1.
        weights = weights / pypto.maximum(pypto.sum(weights, -1, True), 0.5)
        weights = round_like(weights, caches[0])
        self.for_values()
        return pypto.matmul(weights, gather(t, caches[0], rows, False), weights.dtype)


def _up_project(t: Tensors, spec: MlaSpec, x: Tensor, out: Tensor, to_values: bool) -> None:
    """Each head of `x` through its own rows of `kv_up`: as values, or back from keys.

    x: [heads * tokens, rank] for values, and otherwise [tokens, heads * head_dim]
    """
    rank, per_head = t.latent_cache.shape[1], t.kv_up.outputs // spec.heads
    plain, tokens = spec.head_dim - t.rope_cache.shape[1], out.shape[0]
    first, count, depth = (plain, per_head - plain, rank) if to_values else (0, plain, plain)
    name, columns = "values" if to_values else "absorb", out.shape[1] // spec.heads
    # After the indexer's barrier the queries are whole, and they are absorbed while it sorts.
    for rows in chunks(tokens, spec.rows, name, barrier=to_values or not spec.top_k):
        pypto.set_semantic_label(name)
        for head in range(spec.heads):
            tiles.for_columns(rows.size, columns)
            row_tiles.for_each_head(rows.size, spec.heads, depth, columns)
            if to_values:
                part = Rows(rows.first + head * tokens, rows.size).of(x)
            else:
                part = columns_of(x, rows, head * spec.head_dim, depth)
            row = head * per_head + first or after_earlier_work(t)
            weight = t.kv_up.part(row, count)
            dtype = out.dtype if weight.adapter is None else DT_FP32
            y = pypto.matmul(part, weight.values, dtype, b_trans=to_values)
            y = round_like(adapted(y, part, weight.adapter, columns, backwards=not to_values), out)
            pypto.assemble(y, [rows.first, head * columns], out)


class _Attention(NamedTuple):
    """The result is kept head by head. By token, 128 heads of 512 would pass `MOST_DEPTH`."""

    absorbed: Tensor  # [tokens * heads, rank]
    query: Tensor  # [tokens * heads, head_dim]
    mixed: Tensor  # [heads, tokens * rank]

    def heads(self, t: Tensors, spec: MlaSpec, token: Scalar) -> list[Tensor]:
        first, rope_dim = token * spec.heads, t.rope_cache.shape[1]
        return [
            pypto.view(self.absorbed, [spec.heads, self.absorbed.shape[1]], [first, 0]),
            pypto.view(self.query, [spec.heads, rope_dim], [first, spec.head_dim - rope_dim]),
        ]

    def store(self, token: Scalar, x: Tensor) -> None:
        pypto.assemble(round_like(x, self.mixed), [0, token * x.shape[1]], self.mixed)

    def store_zeros_unless(self, seen: Scalar, token: Scalar, heads: int) -> None:
        for _ in pypto.loop(1 - seen, name="nothing_seen", idx_name="nothing_seen"):
            tiles.for_columns(heads, self.absorbed.shape[1])
            self.store(token, pypto.full([heads, self.absorbed.shape[1]], 0.0, DT_FP32))


def _attend_selected(
    t: Tensors, spec: MlaSpec, a: _Attention, selection: Selection, counts: Tensor | None
) -> None:
    width, tokens = selection.rows.shape[1], t.lengths.shape[0]
    for token in pypto.loop(tokens, name="attention", idx_name="token", submit_before_loop=True):
        seen = least(most(t.lengths[token, 0], 0), 1)
        live = seen * width if counts is None else least(most(counts[token, 0], 1), width)
        for _ in pypto.loop(seen, name="selected", idx_name="selected"):
            pypto.set_semantic_label("attention")
            rows, bias = (
                pypto.view(x, [1, width], [token, 0], valid_shape=[1, live]) for x in selection
            )
            query, caches = _Query(spec, a.heads(t, spec, token)), (t.latent_cache, t.rope_cache)
            a.store(token, query.attend(t, caches, rows, bias, live))
            del query, rows, bias  # PyPTO writes to memory whatever outlives the turn
        a.store_zeros_unless(seen, token, spec.heads)


def _absorb_chunk(
    t: Tensors, query: _Query, softmax: Softmax, token: Scalar, chunk: cache.KvChunk, first: bool
) -> None:
    def rows_of(x: Tensor) -> Tensor:
        return chunk.of(x, x.shape[1])

    def mix(weights: Tensor) -> Tensor:
        weights = round_like(weights, t.latent_cache)
        query.for_values()
        return pypto.matmul(weights, rows_of(t.latent_cache), DT_FP32)

    query.for_keys()
    keys = side_by_side([rows_of(t.latent_cache), rows_of(t.rope_cache)], chunk.live)
    scores = query.scores(keys, chunk.live)
    if t.mask is not None:
        corner = [token, chunk.position]
        scores += pypto.view(t.mask, [1, chunk.size], corner, valid_shape=[1, chunk.live])
    softmax.absorb(scores, mix, first)


def _attend_all(t: Tensors, spec: MlaSpec, a: _Attention) -> None:
    size, rank = CONTEXT_TILE * (8 if spec.whole_tiles else 1), a.absorbed.shape[1]
    tokens = t.lengths.shape[0]
    for token in pypto.loop(tokens, name="attention", idx_name="token", submit_before_loop=True):
        length = t.lengths[token, 0]
        start, stop = cache.visible(t, spec, length, length)
        softmax = Softmax(spec.heads, spec.heads, rank)
        pages = cache.Pages(t, spec, t.latent_cache, t.sequences[token, 0])
        for chunk in cache.kv_chunks(pages, start, stop, size):
            first = bool(pypto.cond(pypto.is_loop_begin(chunk.turn)))
            last = bool(pypto.cond(pypto.is_loop_end(chunk.turn)))
            pypto.set_semantic_label("attention")
            _absorb_chunk(t, _Query(spec, a.heads(t, spec, token)), softmax, token, chunk, first)
            if last:
                a.store(token, softmax.result())
        a.store_zeros_unless(least(stop, 1), token, spec.heads)


def attend(
    t: Tensors,
    spec: MlaSpec,
    out: Tensor,
    selection: Selection | None,
    counts: Tensor | None = None,
) -> None:
    """`t.query`: [tokens, heads, head_dim] -> out: [tokens, heads * value_dim]

    counts: [tokens, 1]; no token's selection has anything beyond its count.
    """
    query = t.query
    tokens, rank = query.shape[0], t.latent_cache.shape[1]
    by_head = [tokens * spec.heads, rank]
    flat = reshaped(query, [tokens, spec.heads * spec.head_dim], "query_tokens")
    _up_project(t, spec, flat, t.absorbed, to_values=False)
    a = _Attention(
        reshaped(t.absorbed, by_head, "absorbed_heads", barrier=True),
        reshaped(query, [tokens * spec.heads, spec.head_dim], "query_heads"),
        t.mixed,
    )
    if selection is None:
        _attend_all(t, spec, a)
    else:
        _attend_selected(t, spec, a, selection, counts)
    mixed = reshaped(a.mixed, by_head, "mixed_rows", barrier=True)
    _up_project(t, spec, mixed, out, to_values=True)
