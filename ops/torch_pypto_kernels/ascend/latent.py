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

from ..selection import SELECTED_STRETCH, selection_width
from ..spec import KernelSpec
from . import blocks, cache, row_tiles, tiles
from .attention import Softmax
from .indexer import Index, Label, select
from .latent_pieces import evens_first, layer_norm, on_part, project_narrow
from .paged_rows import Heads, Selection, after_earlier_work, reshaped, side_by_side
from .pieces import (
    Projection,
    as_rows_of,
    normed_input,
    project,
    rotate,
    round_like,
    split_heads,
)
from .tensors import Rows, Scalar, Tensors, chunks, least, most


def _project(t: Tensors, x: Tensor, *names: str) -> dict[str, Tensor]:
    """By those of the named projections that the call has, side by side."""
    given = [name for name in names if f"{name}_weight" in vars(t)]
    results = project(x, *(Projection.named(t, name) for name in given))
    return dict(zip(given, results, strict=True))


def _rope(t: Tensors, rows: Rows, deinterleave: bool, x: Tensor) -> Tensor:
    return rotate(evens_first(x) if deinterleave else x, rows.of(t.cos), rows.of(t.sin), False)


def _rotated(
    x: Tensor, width: int, start: int, rope: Callable[[Tensor], Tensor], size: int
) -> Tensor:
    """[rows, heads * width] -> [rows, heads, width]"""
    return on_part(split_heads(x, width, None, 0.0), start, size, rope)


def _store(rows: Rows, x: Tensor, tensor: Tensor) -> None:
    x = as_rows_of(x, tensor)
    tiles.for_whole_rows(tensor.shape[1])
    rows.store(x, tensor)


def _prolog(t: Tensors, spec: KernelSpec, query: Tensor | None, index: Index | None) -> None:
    """Writes the caches, query: [tokens, heads * head_dim], and the index's query and weights."""
    rope_dim = t.cos.shape[2]
    for rows in chunks(t.hidden.shape[0], spec.rows, "prolog"):
        pypto.set_semantic_label("prolog")
        normed = normed_input(rows.of(t.hidden), t.attn_norm, spec.eps, t.attn_norm_bias)
        if "q_down_weight" in vars(t):
            y = _project(t, normed, "q_down", "kv_down", "index_k")
            low = normed_input(y["q_down"], t.q_down_norm, spec.qk_eps)
            y |= _project(t, low, "q_up", "index_q")
        else:
            y = _project(t, normed, "q_up", "index_q", "kv_down", "index_k")
        if query is not None:
            rope, rank = partial(_rope, t, rows, spec.deinterleave), t.latent_cache.shape[1]
            _store(
                rows,
                _rotated(y["q_up"], spec.head_dim, spec.head_dim - rope_dim, rope, rope_dim),
                query,
            )
            latent = pypto.view(y["kv_down"], [rows.size, rank], [0, 0])
            cache.write(
                t.latent_cache, rows.of(t.slots), normed_input(latent, t.kv_norm, spec.qk_eps)
            )
            key = pypto.view(y["kv_down"], [rows.size, rope_dim], [0, rank])
            cache.write(t.rope_cache, rows.of(t.slots), _rotated(key, rope_dim, 0, rope, rope_dim))
        if index is not None:
            rope, width = partial(_rope, t, rows, False), index.cache.shape[1]
            _store(rows, _rotated(y["index_q"], width, 0, rope, rope_dim), index.query)
            tiles.for_whole_rows(width)
            gain = pypto.view(t.index_norm, [1, width], [after_earlier_work(t), 0])
            key = layer_norm(y["index_k"], gain, t.index_norm_bias, spec.index_eps)
            slots = rows.of(vars(t).get("index_slots", t.slots))
            cache.write(index.cache, slots, _rotated(key, width, 0, rope, rope_dim))
            rows.store(project_narrow(normed, t.index_head_weight, t.hidden), index.weights)


def _index(t: Tensors, spec: KernelSpec) -> Index:
    tokens, heads = t.hidden.shape[0], t.index_head_weight.shape[0]
    return Index(
        query=pypto.tensor([tokens, t.index_q_weight.shape[0]], t.hidden.dtype, "index_query"),
        weights=pypto.tensor([tokens, heads], DT_FP32, "index_weights"),
        cache=t.index_cache,
        rows=t.cache_rows,
        whole_tiles=spec.whole_tiles,
        lengths=vars(t).get("index_lengths", t.lengths),
        mask=vars(t).get("index_mask"),
    )


def _up_project(t: Tensors, spec: KernelSpec, x: Tensor, out: Tensor, to_values: bool) -> None:
    """Each head of `x` through its own rows of `kv_up_weight`: as values, or back from keys."""
    rank, each = t.latent_cache.shape[1], t.kv_up_weight.shape[0] // spec.heads
    plain, stride = spec.head_dim - t.rope_cache.shape[1], x.shape[1] // spec.heads
    first, count, depth = (plain, each - plain, rank) if to_values else (0, plain, plain)
    name, columns = "values" if to_values else "absorb", out.shape[1] // spec.heads
    for rows in chunks(x.shape[0], spec.rows, name):
        pypto.set_semantic_label(name)
        tiles.for_columns(rows.size, columns)
        row_tiles.for_each_head(rows.size, spec.heads, depth, columns)
        for head in range(spec.heads):
            part = pypto.view(x, [rows.size, depth], [rows.first, head * stride])
            row = head * each + first or after_earlier_work(t)
            weight = pypto.view(t.kv_up_weight, [count, rank], [row, 0])
            y = pypto.matmul(part, weight, out.dtype, b_trans=to_values)
            pypto.assemble(y, [rows.first, head * columns], out)


class _Attention(NamedTuple):
    """Each has a row for each head of each token."""

    absorbed: Tensor
    query: Tensor
    mixed: Tensor

    def heads(self, t: Tensors, spec: KernelSpec, token: Scalar) -> list[Tensor]:
        first, rope_dim = token * spec.heads, t.rope_cache.shape[1]
        return [
            pypto.view(self.absorbed, [spec.heads, self.absorbed.shape[1]], [first, 0]),
            pypto.view(self.query, [spec.heads, rope_dim], [first, spec.head_dim - rope_dim]),
        ]

    def store(self, token: Scalar, x: Tensor) -> None:
        pypto.assemble(round_like(x, self.mixed), [token * x.shape[0], 0], self.mixed)


def _attend_selected(
    t: Tensors, spec: KernelSpec, a: _Attention, selection: Selection, counts: Tensor | None
) -> None:
    """counts: [tokens, 1]; no token's selection has anything beyond its count."""
    width = selection.rows.shape[1]
    size, tokens = min(width, SELECTED_STRETCH), t.lengths.shape[0]
    for token in pypto.loop(tokens, name="attention", idx_name="token", submit_before_loop=True):
        count = width if counts is None else least(most(counts[token, 0], 1), width)
        softmax = Softmax(spec.heads, spec.heads, a.mixed.shape[1])
        for turn in pypto.loop((count + size - 1) // size, name="context", idx_name="context"):
            first = size == width or bool(pypto.cond(pypto.is_loop_begin(turn)))
            last = size == width or bool(pypto.cond(pypto.is_loop_end(turn)))
            pypto.set_semantic_label("attention")
            heads = Heads(spec, a.heads(t, spec, token), softmax)
            part = selection.part(token, turn * size, size)
            heads.absorb_selected(t, (t.latent_cache, t.rope_cache), part, first)
            if last:
                a.store(token, heads.result())
            del heads, part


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
    scores = heads.scores(
        side_by_side([rows_of(t.latent_cache), rows_of(t.rope_cache)], stretch.live)
    )
    valid = [scores.shape[0], stretch.live]
    scores = pypto.view(scores, scores.shape, [0, 0], valid_shape=valid) * heads.spec.scale
    if t.mask is not None:
        corner = [token, stretch.position]
        scores += pypto.view(t.mask, [1, stretch.size], corner, valid_shape=[1, stretch.live])
    heads.softmax.absorb(scores, mix, first)


def _attend_all(t: Tensors, spec: KernelSpec, a: _Attention) -> None:
    paging = Tensors(**vars(t), key_cache=t.latent_cache)
    size, rank = tiles.stretch_for(spec), a.mixed.shape[1]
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
        for _ in pypto.loop(1 - least(stop, 1), name="nothing_seen", idx_name="nothing_seen"):
            tiles.for_columns(spec.heads, rank)
            a.store(token, pypto.full([spec.heads, rank], 0.0, DT_FP32))


def _attention(
    t: Tensors, spec: KernelSpec, query: Tensor, attend: Callable[[_Attention], None], out: Tensor
) -> None:
    """query: [tokens, heads * head_dim]; out: [tokens, heads * value_dim]"""
    tokens, rank = query.shape[0], t.latent_cache.shape[1]
    by_token, by_head = [tokens, spec.heads * rank], [tokens * spec.heads, rank]
    absorbed = pypto.tensor(by_token, query.dtype, "absorbed")
    _up_project(t, spec, query, absorbed, to_values=False)
    a = _Attention(
        reshaped(absorbed, by_head, "absorbed_heads"),
        reshaped(query, [tokens * spec.heads, spec.head_dim], "query_heads"),
        pypto.tensor(by_head, query.dtype, "mixed"),
    )
    attend(a)
    _up_project(t, spec, reshaped(a.mixed, by_token, "mixed_tokens"), out, to_values=True)


def _attend_indexed(t: Tensors, spec: KernelSpec, index: Index, a: _Attention) -> None:
    selection = Selection.empty(t.hidden.shape[0], selection_width(spec.top_k))
    labels = [Label(vars(t).get("latent_rows", t.cache_rows))]
    labels += [Label(t.latent_bias, by_token=True)] if "latent_bias" in vars(t) else []

    def store(token: Scalar, bias: Tensor, rows: Tensor, added: Tensor | None = None) -> None:
        selection.store(token, bias if added is None else bias + added, rows)

    select(t, spec, index, labels, store)
    _attend_selected(t, spec, a, selection, index.lengths)


def _front(t: Tensors, spec: KernelSpec, out: Tensor) -> None:
    query = pypto.tensor([t.hidden.shape[0], t.q_up_weight.shape[0]], t.hidden.dtype, "query")
    index = _index(t, spec) if spec.top_k else None
    _prolog(t, spec, query, index)
    attend = (
        partial(_attend_all, t, spec) if index is None else partial(_attend_indexed, t, spec, index)
    )
    _attention(t, spec, query, attend, out)


def lightning_indexer(t: Tensors, spec: KernelSpec) -> None:
    def store(token: Scalar, bias: Tensor, positions: Tensor) -> None:
        chosen = pypto.where(pypto.gt(bias, -math.inf), pypto.cast(positions, DT_FP32), -1.0)
        chosen = pypto.view(pypto.cast(chosen, DT_INT32), [1, spec.top_k], [0, 0])
        pypto.assemble(chosen, [token, 0], t.out)

    index = _index(t, spec)
    _prolog(t, spec, None, index)
    select(t, spec, index, [Label(t.index_positions)], store)


def latent_attention(t: Tensors, spec: KernelSpec) -> None:
    def attend(a: _Attention) -> None:
        if "selected_rows" in vars(t):
            _attend_selected(t, spec, a, Selection(t.selected_rows, t.selected_bias), None)
        else:
            _attend_all(t, spec, a)

    _attention(t, spec, t.query, attend, t.out)


def mla_block(t: Tensors, spec: KernelSpec) -> None:
    attended = pypto.tensor([t.hidden.shape[0], t.o_weight.shape[1]], t.hidden.dtype, "attended")
    _front(t, spec, attended)
    blocks.output(t, spec, attended)


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "mla_prolog": lambda t, spec: _prolog(t, spec, t.out, None),
    "lightning_indexer": lightning_indexer,
    "latent_attention": latent_attention,
    "mla_front": lambda t, spec: _front(t, spec, t.out),
    "mla_block": mla_block,
}
