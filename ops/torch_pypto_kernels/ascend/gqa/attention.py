"""Paged attention.

A prefill has `t.query_tiles`, int32 [tiles, 5]: the sequence, first token, number of tokens, and
least and greatest length. `t.positions` is then fp32 [1, context] and counts from 0.
`t.gate_logits`, where the queries have gates, is laid out as the result is.
`t.spread` is [tokens * heads, bundle * head_dim], and zeros wherever `spread` does not write.
"""

import math
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from ..pieces import tiles
from ..pieces.cache import KvChunk, Pages, kv_chunks, visible
from ..pieces.rowwise import round_like, widen
from ..pieces.softmax import Queries, Softmax
from ..pieces.tensors import Rows, Scalar, Tensors, after_earlier_work, chunks, in_turn, least
from ..spec import QUERY_TILE
from . import attention_tiles
from .spec import GqaSpec


class Bundle(NamedTuple):
    """Neighbouring KV heads from `kv_head`, whose keys lie side by side and are loaded as one."""

    kv_head: Scalar
    q: Tensor  # [their heads, their KV heads * head_dim], as `spread` makes it
    softmax: Softmax


def _zeros_unless(
    seen: Scalar, rows: Queries, width: int, corner: list[Scalar], attended: Tensor
) -> None:
    """The result for tokens whose loop over the context had no step."""
    for _ in pypto.loop(1 - least(seen, 1), name="nothing_seen", idx_name="nothing_seen"):
        tiles.for_scores(rows.size, width)
        zeros = pypto.full([rows.size, width], 0.0, DT_FP32, valid_shape=[rows.live, width])
        pypto.assemble(round_like(zeros, attended), corner, attended)


def spread(t: Tensors, spec: GqaSpec, rows: Rows, q: Tensor) -> None:
    """q: [rows * heads, head_dim] -> `t.spread`, each head under its own KV head.

    One product with the keys of a whole bundle then gives every head its own scores.
    """
    group = spec.heads // spec.kv_heads
    pypto.set_vec_tile_shapes(spec.heads, spec.head_dim)
    for index in range(rows.size * spec.kv_heads):
        corner = [rows.first * spec.heads + index * group, index % spec.bundle * spec.head_dim]
        pypto.assemble(round_like(Rows(index * group, group).of(q), t.spread), corner, t.spread)


def spread_given(t: Tensors, spec: GqaSpec) -> None:
    for rows in chunks(t.spread.shape[0] // spec.heads, spec.rows, "spread"):
        pypto.set_semantic_label("attention")
        pypto.set_vec_tile_shapes(spec.heads, spec.head_dim)
        attention_tiles.for_queries(spec, rows.size)
        # Widened, a token's queries take one task, and as bare copies one for each KV head.
        with tiles.as_one_task(rows.size == 1):
            spread(t, spec, rows, widen(rows.times(spec.heads).of(t.query)))


def _store(t: Tensors, x: Tensor, rows: Queries, column: Scalar, attended: Tensor) -> None:
    """x: [rows, head_dim]"""
    if t.gate_logits is not None:
        logits = widen(rows.of(t.gate_logits, column, x.shape[1], x.shape[1]))
        x = x / (pypto.exp(logits * -1.0) + 1.0)
    pypto.assemble(round_like(x, attended), [rows.first, column], attended)


def _store_own_columns(
    t: Tensors, spec: GqaSpec, x: Tensor, first: Scalar, attended: Tensor
) -> None:
    """Of each row of x: [rows, bundle * head_dim], stores the part under its own KV head."""
    group, width = spec.heads // spec.kv_heads, spec.head_dim
    for head in range(x.shape[1] // width):
        own = pypto.view(x, [group, width], [head * group, head * width])
        _store(t, own, Queries(first + head * group, group, group), 0, attended)


def _hide_unseen(
    t: Tensors, spec: GqaSpec, scores: Tensor, rows: Queries, chunk: KvChunk
) -> Tensor:
    """-inf where a token's own length, or the window, ends within the chunk."""
    shape, live = [rows.size, chunk.size], [rows.live, chunk.live]
    ahead = pypto.cast(rows.of(t.lengths, 0, 1, 1), DT_FP32)
    start = [0, chunk.position]
    steps = pypto.view(t.positions, [1, chunk.size], start, valid_shape=[1, chunk.live])
    distance = pypto.expand_clone(ahead, shape, valid_shape=live) - steps
    scores = pypto.where(pypto.gt(distance, 0.0), scores, -math.inf)
    if spec.window:
        scores = pypto.where(pypto.gt(distance, float(spec.window)), -math.inf, scores)
    return scores


def _absorb(
    t: Tensors, spec: GqaSpec, bundle: Bundle, tokens: Queries, chunk: KvChunk, first: bool
) -> None:
    """A bundle's rows against one chunk. They are the heads of one token, or a tile of tokens."""
    rows, width = bundle.q.shape
    pypto.set_vec_tile_shapes(chunk.piece, width)
    keys, values = (
        chunk.of(cache, width, bundle.kv_head) for cache in (t.key_cache, t.value_cache)
    )

    def mix(weights: Tensor) -> Tensor:
        weights = round_like(weights, values)
        pypto.set_pass_options(sg_set_scope=-1)
        attention_tiles.for_values(spec, rows, chunk.size, chunk.piece, width)
        return pypto.matmul(weights, values, DT_FP32)

    attention_tiles.for_scores(spec, rows, chunk.size, chunk.piece, width)
    scores = pypto.matmul(bundle.q, keys, DT_FP32, b_trans=True)
    # From here to the weights is a task of its own. PyPTO would otherwise join it to the update of
    # the running softmax, and each chunk's product would wait for the one before.
    pypto.set_pass_options(sg_set_scope=1)
    live = [bundle.softmax.rows.live, chunk.live]
    scores = pypto.view(scores, scores.shape, [0, 0], valid_shape=live) * spec.scale
    if t.mask is not None:
        scores = scores + tokens.of(t.mask, chunk.position, chunk.size, chunk.live)
    if spec.prefill:
        scores = _hide_unseen(t, spec, scores, tokens, chunk)
    bundle.softmax.absorb(scores, mix, first)


def _attend_one_token(t: Tensors, spec: GqaSpec, attended: Tensor) -> None:
    """attended, `t.query`: [tokens * heads, head_dim]"""
    bundle, size = spec.bundle, attention_tiles.kv_chunk_for(spec)
    rows = bundle * spec.heads // spec.kv_heads
    query, tokens = t.spread if spec.spreads else t.query, t.lengths.shape[0]
    # One barrier is cheaper than an edge from each write of the cache to each task that reads it.
    for token in pypto.loop(tokens, name="attention", idx_name="token", submit_before_loop=True):
        length = t.lengths[token, 0]
        start, stop = visible(t, spec, length, length)
        softmaxes = [Softmax(rows, rows, query.shape[1]) for _ in range(spec.heads // rows)]
        for chunk in kv_chunks(Pages(t, spec, t.key_cache, token), start, stop, size):
            first = bool(pypto.cond(pypto.is_loop_begin(chunk.turn)))
            last = bool(pypto.cond(pypto.is_loop_end(chunk.turn)))
            pypto.set_semantic_label("attention")
            for index, softmax in enumerate(softmaxes):
                corner = [token * spec.heads + index * rows, 0]
                q = pypto.view(query, [rows, query.shape[1]], corner)
                own = Bundle(index * bundle, q, softmax)
                _absorb(t, spec, own, Queries(token, 1, 1), chunk, first)
                if last:
                    _store_own_columns(t, spec, softmax.result(), corner[0], attended)
        corner = [token * spec.heads, 0]
        _zeros_unless(stop, Queries(0, spec.heads, spec.heads), spec.head_dim, corner, attended)


def _attend_in_tiles(
    t: Tensors, spec: GqaSpec, plan: Tensor, query: Tensor, attended: Tensor
) -> None:
    """query, attended: [tokens, heads * head_dim]"""
    width, group = spec.head_dim, spec.heads // spec.kv_heads
    count, size = plan.shape[0] * spec.heads, attention_tiles.kv_chunk_for(spec)
    for item in pypto.loop(count, name="attention", idx_name="item", submit_before_loop=True):
        tile, head = item // spec.heads, item % spec.heads
        rows = Queries(plan[tile, 1], QUERY_TILE, plan[tile, 2])
        start, stop = visible(t, spec, plan[tile, 3], plan[tile, 4] * least(rows.live, 1))
        softmax = Softmax(QUERY_TILE, rows.live, width)
        corner = [rows.first, head * width]
        pages = Pages(t, spec, t.key_cache, plan[tile, 0])
        for chunk in kv_chunks(pages, start, stop, size):
            first = bool(pypto.cond(pypto.is_loop_begin(chunk.turn)))
            pypto.set_semantic_label("attention")
            q = rows.of(query, head * width, width, width)
            _absorb(t, spec, Bundle(head // group, q, softmax), rows, chunk, first)
            if pypto.cond(pypto.is_loop_end(chunk.turn)):
                _store(t, softmax.result(), rows, head * width, attended)
        _zeros_unless(stop + 1 - least(rows.live, 1), rows, width, corner, attended)


def _await_earlier_work(t: Tensors, attended: Tensor) -> None:
    """Until this has been queued, the loops' bounds may not read an input.

    Attention overwrites what it stores, after its barrier.
    """
    for _ in in_turn("earlier_work"):
        pypto.set_semantic_label("attention")
        pypto.set_vec_tile_shapes(1, 64)
        zeros = round_like(pypto.full([1, 64], 0.0, DT_FP32), attended)
        pypto.assemble(zeros, [after_earlier_work(t), 0], attended)


def attend(t: Tensors, spec: GqaSpec, attended: Tensor) -> None:
    """attended, `t.query`: a row for each token if they come in tiles, or else for each head."""
    _await_earlier_work(t, attended)
    if spec.prefill:
        _attend_in_tiles(t, spec, t.query_tiles, t.query, attended)
    else:
        _attend_one_token(t, spec, attended)
