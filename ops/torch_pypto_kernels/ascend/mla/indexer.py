"""The lightning indexer's choice: the positions with the largest sum of weighted ReLU scores.

`t.sequences` is int32 [tokens, 1]. `t.positions` is int32 [1, context] and counts from 0. A context
is a whole number of `INDEX_CHUNK`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from ..pieces import tiles
from ..pieces.paged_rows import gather
from ..pieces.tensors import Scalar, Tensors, least, most, reshaped
from ..selection import INDEX_CHUNK, selection_width
from ..spec import CONTEXT_TILE, AttentionSpec
from . import row_tiles


class Index(NamedTuple):
    query: Tensor  # [tokens, heads * width] or [tokens, heads, width]
    weights: Tensor  # fp32 [tokens, heads]
    cache: Tensor  # [rows, width]
    rows: Tensor  # int32 [sequences, context]: each position's row of the cache
    whole_tiles: bool  # each tile of positions has consecutive rows
    lengths: Tensor  # int32 [tokens, 1]
    mask: Tensor | None  # fp32 [tokens, context]


class Payload(NamedTuple):
    """What is kept of a chosen position. Looking it up later would be a read for each."""

    values: Tensor  # int32 or fp32 [tokens or sequences, context]
    by_token: bool = False


def _chunk(x: Tensor, row: Scalar, first: Scalar) -> Tensor:
    return pypto.view(x, [1, INDEX_CHUNK], [row, first])


def _keys(t: Tensors, index: Index, sequence: Scalar, first: Scalar) -> Tensor:
    """Whatever lies beyond the length spoils only its own score."""
    if not index.whole_tiles:
        return gather(t, index.cache, _chunk(index.rows, sequence, first), True)
    width = index.cache.shape[1]
    keys = pypto.tensor([INDEX_CHUNK, width], index.cache.dtype, "keys")
    for at in range(0, INDEX_CHUNK, CONTEXT_TILE):
        row = index.rows[sequence, first + at]
        pypto.assemble(pypto.view(index.cache, [CONTEXT_TILE, width], [row, 0]), [at, 0], keys)
    return keys


def _scores(
    t: Tensors, spec: AttentionSpec, index: Index, heads: int, token: Scalar, first: Scalar
) -> Tensor:
    """[1, chunk]. Here `index` has a row of query and weights for each head."""
    width = index.cache.shape[1]
    row_tiles.for_index_keys(spec.rows, heads, width)
    pypto.set_vec_tile_shapes(CONTEXT_TILE, width)
    query = pypto.view(index.query, [heads, width], [token * heads, 0])
    keys = _keys(t, index, t.sequences[token, 0], first)
    products = pypto.matmul(query, keys, DT_FP32, b_trans=True)
    row_tiles.for_sum_of_heads(heads)
    weights = pypto.view(index.weights, [heads, 1], [token * heads, 0])
    scores = pypto.sum(pypto.relu(products) * weights, dim=0, keepdim=True)
    tiles.for_choice(INDEX_CHUNK)
    if index.mask is not None:
        scores = scores + _chunk(index.mask, token, first)
    length = pypto.cast(pypto.view(index.lengths, [1, 1], [token, 0]), DT_FP32)
    beyond = pypto.cast(_chunk(t.positions, 0, first), DT_FP32) - length
    return pypto.where(pypto.lt(beyond, 0.0), scores, -math.inf)


def _best(columns: list[Tensor], count: int) -> list[Tensor]:
    """The `count` largest of the first, in order, and the same places of the others."""
    scores, places = pypto.topk(columns[0], count, -1)
    return [scores, *(pypto.gather(each, 1, places) for each in columns[1:])]


def _hiding(t: Tensors, best: Tensor, top_k: int) -> Tensor:
    """0 where a position is chosen, and -inf elsewhere."""
    bias = pypto.where(pypto.gt(best, -math.inf), 0.0, -math.inf)
    if top_k == best.shape[1]:
        return bias
    rank = pypto.cast(pypto.view(t.positions, best.shape, [0, 0]), DT_FP32)
    return pypto.where(pypto.lt(rank, float(top_k)), bias, -math.inf)


def select(
    t: Tensors,
    spec: AttentionSpec,
    index: Index,
    payloads: Sequence[Payload],
    store: Callable[..., None],
) -> None:
    """Calls `store(token, bias, *payloads)`, all [1, selection_width], with the best first.

    A task before this must have used `after_earlier_work`.
    Each chunk is merged into the choice so far, so no memory grows with the context.
    """
    tokens, heads = index.weights.shape
    width = selection_width(spec.top_k)
    index = index._replace(
        query=reshaped(index.query, [tokens * heads, index.cache.shape[1]], "index_query"),
        weights=reshaped(index.weights, [tokens * heads, 1], "index_weights"),
    )
    count = index.lengths.shape[0]
    for token in pypto.loop(count, name="indexer", idx_name="scored", submit_before_loop=True):
        length = least(most(index.lengths[token, 0], 1), t.positions.shape[1])
        dtypes = [DT_FP32, *(payload.values.dtype for payload in payloads)]
        kept = [pypto.tensor([1, width], dtype, "kept") for dtype in dtypes]
        turns = (length + INDEX_CHUNK - 1) // INDEX_CHUNK
        for turn in pypto.loop(turns, name="index_context", idx_name="index_turn"):
            is_first = bool(pypto.cond(pypto.is_loop_begin(turn)))
            is_last = bool(pypto.cond(pypto.is_loop_end(turn)))
            pypto.set_semantic_label("indexer")
            first, sequence = turn * INDEX_CHUNK, t.sequences[token, 0]
            found = [_scores(t, spec, index, heads, token, first)]
            found += [_chunk(x, token if own else sequence, first) for x, own in payloads]
            tiles.for_choice(width + INDEX_CHUNK)
            if not is_first:
                found = [pypto.concat([*pair], 1) for pair in zip(kept, found, strict=True)]
            found = _best(found, width)
            if is_last:
                store(token, _hiding(t, found[0], spec.top_k), *found[1:])
            else:
                for old, new in zip(kept, found, strict=True):
                    old[:] = new
            del found  # PyPTO writes to memory whatever outlives the turn
