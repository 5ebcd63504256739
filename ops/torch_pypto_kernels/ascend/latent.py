"""The kernels of multi-head latent attention: DeepSeek V3 and V3.2.

The key and value up-projections are applied to the query and to the result, so that attention reads
the cache as it is.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..spec import CONTEXT_TILE, KernelSpec
from . import blocks, cache, row_tiles, tiles
from .attention import Softmax
from .indexer import Index, Label, select
from .paged_rows import Heads, Query, Selection, after_earlier_work, reshaped, side_by_side
from .pieces import round_like
from .prolog import prolog
from .tensors import Rows, Scalar, Tensors, chunks, columns_of, least, most


def _index(t: Tensors, spec: KernelSpec) -> Index:
    return Index(
        query=t.index_query,
        weights=t.index_weights,
        cache=t.index_cache,
        rows=t.cache_rows,
        whole_tiles=spec.whole_tiles,
        lengths=vars(t).get("index_lengths", t.lengths),
        mask=vars(t).get("index_mask"),
    )


def _up_project(t: Tensors, spec: KernelSpec, x: Tensor, out: Tensor, to_values: bool) -> None:
    """Each head of `x` through its own rows of `kv_up_weight`: as values, or back from keys.

    x: [heads * tokens, rank] for values, and otherwise [tokens, heads * head_dim]
    """
    rank, each = t.latent_cache.shape[1], t.kv_up_weight.shape[0] // spec.heads
    plain, tokens = spec.head_dim - t.rope_cache.shape[1], out.shape[0]
    first, count, depth = (plain, each - plain, rank) if to_values else (0, plain, plain)
    name, columns = "values" if to_values else "absorb", out.shape[1] // spec.heads
    # After the indexer's barrier the queries are whole, and they are absorbed while it sorts.
    for rows in chunks(tokens, spec.rows, name, barrier=to_values or not spec.top_k):
        pypto.set_semantic_label(name)
        tiles.for_columns(rows.size, columns)
        row_tiles.for_each_head(rows.size, spec.heads, depth, columns)
        for head in range(spec.heads):
            if to_values:
                part = Rows(rows.first + head * tokens, rows.size).of(x)
            else:
                part = columns_of(x, rows, head * spec.head_dim, depth)
            row = head * each + first or after_earlier_work(t)
            weight = pypto.view(t.kv_up_weight, [count, rank], [row, 0])
            y = pypto.matmul(part, weight, out.dtype, b_trans=to_values)
            pypto.assemble(y, [rows.first, head * columns], out)


class _Attention(NamedTuple):
    """The result is kept head by head. By token, 128 heads of 512 would pass `MOST_DEPTH`."""

    absorbed: Tensor  # [tokens * heads, rank]
    query: Tensor  # [tokens * heads, head_dim]
    mixed: Tensor  # [heads, tokens * rank]

    def heads(self, t: Tensors, spec: KernelSpec, token: Scalar) -> list[Tensor]:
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
    t: Tensors, spec: KernelSpec, a: _Attention, selection: Selection, counts: Tensor | None
) -> None:
    """counts: [tokens, 1]; no token's selection has anything beyond its count."""
    width, tokens = selection.rows.shape[1], t.lengths.shape[0]
    for token in pypto.loop(tokens, name="attention", idx_name="token", submit_before_loop=True):
        seen = least(most(t.lengths[token, 0], 0), 1)
        live = seen * width if counts is None else least(most(counts[token, 0], 1), width)
        for _ in pypto.loop(seen, name="selected", idx_name="selected"):
            pypto.set_semantic_label("attention")
            rows, bias = (
                pypto.view(x, [1, width], [token, 0], valid_shape=[1, live]) for x in selection
            )
            query, caches = Query(spec, a.heads(t, spec, token)), (t.latent_cache, t.rope_cache)
            a.store(token, query.attend(t, caches, rows, bias, live))
            del query, rows, bias  # PyPTO writes to memory whatever outlives the turn
        a.store_zeros_unless(seen, token, spec.heads)


def _absorb_stretch(
    t: Tensors, heads: Heads, token: Scalar, stretch: cache.Stretch, first: bool
) -> None:
    def rows_of(x: Tensor) -> Tensor:
        return stretch._replace(spec=replace(heads.spec, head_dim=x.shape[1])).of(x, 0)

    def mix(weights: Tensor) -> Tensor:
        weights = round_like(weights, t.latent_cache)
        heads.for_values()
        return pypto.matmul(weights, rows_of(t.latent_cache), DT_FP32)

    heads.for_keys()
    keys = side_by_side([rows_of(t.latent_cache), rows_of(t.rope_cache)], stretch.live)
    scores = heads.scores(keys, stretch.live)
    if t.mask is not None:
        corner = [token, stretch.position]
        scores += pypto.view(t.mask, [1, stretch.size], corner, valid_shape=[1, stretch.live])
    heads.softmax.absorb(scores, mix, first)


def _attend_all(t: Tensors, spec: KernelSpec, a: _Attention) -> None:
    paging = Tensors(**vars(t), key_cache=t.latent_cache)
    size, rank = CONTEXT_TILE * (8 if spec.whole_tiles else 1), a.absorbed.shape[1]
    tokens = t.lengths.shape[0]
    for token in pypto.loop(tokens, name="attention", idx_name="token", submit_before_loop=True):
        length = t.lengths[token, 0]
        start, stop = cache.visible(paging, spec, length, length)
        softmax = Softmax(spec.heads, spec.heads, rank)
        for stretch in cache.stretches(paging, spec, t.sequences[token, 0], start, stop, size):
            first = bool(pypto.cond(pypto.is_loop_begin(stretch.turn)))
            last = bool(pypto.cond(pypto.is_loop_end(stretch.turn)))
            pypto.set_semantic_label("attention")
            _absorb_stretch(t, Heads(spec, a.heads(t, spec, token), softmax), token, stretch, first)
            if last:
                a.store(token, softmax.result())
        a.store_zeros_unless(least(stop, 1), token, spec.heads)


def _attention(
    t: Tensors, spec: KernelSpec, query: Tensor, attend: Callable[[_Attention], None], out: Tensor
) -> None:
    """query: [tokens, heads, head_dim]; out: [tokens, heads * value_dim]"""
    tokens, rank = query.shape[0], t.latent_cache.shape[1]
    by_head = [tokens * spec.heads, rank]
    flat = reshaped(query, [tokens, spec.heads * spec.head_dim], "query_tokens")
    _up_project(t, spec, flat, t.absorbed, to_values=False)
    a = _Attention(
        reshaped(t.absorbed, by_head, "absorbed_heads", barrier=True),
        reshaped(query, [tokens * spec.heads, spec.head_dim], "query_heads"),
        t.mixed,
    )
    attend(a)
    mixed = reshaped(a.mixed, by_head, "mixed_rows", barrier=True)
    _up_project(t, spec, mixed, out, to_values=True)


def _select(t: Tensors, spec: KernelSpec, index: Index) -> Selection:
    selection = Selection(t.selected_rows, t.selected_bias)
    labels = [Label(vars(t).get("latent_rows", t.cache_rows))]
    labels += [Label(t.latent_bias, by_token=True)] if "latent_bias" in vars(t) else []

    def store(token: Scalar, bias: Tensor, rows: Tensor, added: Tensor | None = None) -> None:
        first = pypto.view(t.cache_rows, [1, 1], [t.sequences[token, 0], 0])
        selection.store(token, bias if added is None else bias + added, rows, first)

    select(t, spec, index, labels, store)
    return selection


def _front(t: Tensors, spec: KernelSpec, out: Tensor) -> None:
    index = _index(t, spec) if spec.top_k else None
    prolog(t, spec, t.query, index)
    attend = partial(_attend_all, t, spec)
    if index is not None:
        selection = _select(t, spec, index)
        attend = partial(_attend_selected, t, spec, selection=selection, counts=index.lengths)
    _attention(t, spec, t.query, attend, out)


def lightning_indexer(t: Tensors, spec: KernelSpec) -> None:
    def store(token: Scalar, bias: Tensor, positions: Tensor) -> None:
        chosen = pypto.where(pypto.gt(bias, -math.inf), pypto.cast(positions, DT_FP32), -1.0)
        chosen = pypto.view(pypto.cast(chosen, DT_INT32), [1, spec.top_k], [0, 0])
        pypto.assemble(chosen, [token, 0], t.out)

    index = _index(t, spec)
    prolog(t, spec, None, index)
    select(t, spec, index, [Label(t.index_positions)], store)


def latent_attention(t: Tensors, spec: KernelSpec) -> None:
    def attend(a: _Attention) -> None:
        if "selected_rows" in vars(t):
            _attend_selected(t, spec, a, Selection(t.selected_rows, t.selected_bias), None)
        else:
            _attend_all(t, spec, a)

    _attention(t, spec, t.query, attend, t.out)


def mla_block(t: Tensors, spec: KernelSpec) -> None:
    _front(t, spec, t.attended)
    blocks.output(t, spec, t.attended)


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "mla_prolog": lambda t, spec: prolog(t, spec, t.out, None),
    "lightning_indexer": lightning_indexer,
    "latent_attention": latent_attention,
    "mla_front": lambda t, spec: _front(t, spec, t.out),
    "mla_block": mla_block,
}
