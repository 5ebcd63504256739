"""The gated delta rule of one token on the vector cores, or of a span in products.

A cache of states is [slots * value_heads * key_dim, value_dim].
"""

from enum import IntEnum
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from ..pieces.rowwise import joined, rms_norm, round_like, silu, widen
from ..pieces.softmax import Queries
from ..pieces.tensors import Rows, Scalar, Tensors
from . import rule_tiles
from .spec import LEVELS, SPAN, DeltaSpec


class Mask(IntEnum):
    """The [SPAN, SPAN] matrices of 0 and 1 that follow one another in `t.masks`."""

    SO_FAR = 0  # the column is the row, or before it
    LATER = 1
    EARLIER = 2
    SAME = 3
    # For blocks of 1, 2, 4 and so on: the column is in a pair's first and the row in its second.
    PAIRS = 4


def state_of(spec: DeltaSpec, slot: Scalar, head: Scalar = 0, heads: int = 1) -> Rows:
    return Rows((slot * spec.value_heads + head) * spec.key_dim, heads * spec.key_dim)


def _output_gates(t: Tensors, spec: DeltaSpec, tokens: Queries, head: Scalar, heads: int) -> Tensor:
    """[tokens, heads * value_dim], of heads that share a key."""
    width = spec.value_dim
    column = head * width + spec.channels
    if spec.packed:
        within = head % spec.group * width + (2 * spec.key_dim + spec.group * width)
        column = head // spec.group * spec.packed_width + within
    return silu(widen(tokens.of(t.projected, column, heads * width, heads * width)))


def _column_sums(x: Tensor) -> Tensor:
    """Adding halves is several times cheaper than the reduction."""
    while x.shape[0] % 2 == 0 and x.shape[0] > 4:
        half = x.shape[0] // 2
        x = Rows(0, half).of(x) + Rows(half, half).of(x)
    return pypto.sum(x, dim=0, keepdim=True)


class Token(NamedTuple):
    """Of a decode step. It may have no slot to read, and none to write."""

    row: Scalar
    source: Scalar | None
    target: Scalar | None
    queries_keys: Tensor  # all tokens', as one column
    gates: Tensor  # likewise


def one_token(t: Tensors, spec: DeltaSpec, token: Token, heads: range, out: Tensor) -> None:
    """Of heads that share a key. They are one task, which loads what they share once.

    PyPTO lets no function both read and write a tensor, so `t.recurrent_before` is the cache again.
    """
    size, width, columns = spec.key_dim, spec.value_dim, rule_tiles.state_columns(spec)
    count, row = len(heads), Queries(token.row, 1, 1)
    # A view of a load is a load of its own, unless there is an op between them.
    pypto.set_vec_tile_shapes(2 * size, count * width)
    first = (token.row * spec.key_heads + heads.start // spec.group) * (2 * size)
    pair = Rows(first, 2 * size).of(token.queries_keys) * 1.0
    query, key = (pypto.expand_clone(Rows(n, size).of(pair), [size, columns]) for n in (0, size))
    first = token.row * (2 * spec.value_heads) + heads.start
    betas, log_decays = (
        pypto.expand_clone(Rows(first + n, count).of(token.gates), [count, columns])
        for n in (0, spec.value_heads)
    )
    decays, gain = pypto.exp(log_decays), widen(t.gated_norm) * 1.0
    values = row.of(t.values, heads.start * width, count * width, count * width) * 1.0

    def read(place: int, column: int) -> Tensor:
        value = pypto.view(values, [1, columns], [0, place * width + column])
        beta, decay = Rows(place, 1).of(betas), Rows(place, 1).of(decays)
        if token.source is None:
            state = key * (value * beta)
        else:
            corner = [state_of(spec, token.source, heads[place]).first, column]
            state = pypto.view(t.recurrent_before, [size, columns], corner) * decay
            state = state + key * ((value - _column_sums(state * key)) * beta)
        if token.target is not None:
            corner = [state_of(spec, token.target, heads[place]).first, column]
            pypto.assemble(state, corner, t.recurrent_cache)
        return _column_sums(state * query)

    normed = [
        rms_norm(joined([read(place, n) for n in range(0, width, columns)]), gain, spec.head_eps)
        for place in range(count)
    ]
    gated = joined(normed) * _output_gates(t, spec, row, heads.start, count)
    pypto.assemble(round_like(gated, out), [token.row, heads.start * width], out)


def _times(a: Tensor, b: Tensor, **transposed: bool) -> Tensor:
    return pypto.matmul(a, b, DT_FP32, **transposed)


def _mask(t: Tensors, index: int) -> Tensor:
    return Rows(index * SPAN, SPAN).of(t.masks)


def sum_decays(t: Tensors, log_decays: Tensor) -> None:
    """Into `t.decays`: from a span's start through each token, and from after each to its end."""
    rule_tiles.for_a_span()
    sums = _times(Rows(Mask.SO_FAR * SPAN, 2 * SPAN).of(t.masks), log_decays)
    Rows(0, 2 * SPAN).store(pypto.exp(sums), t.decays)


def _inverse(t: Tensors, x: Tensor) -> Tensor:
    """Of the identity plus what `x` has below its diagonal. Each level doubles the blocks done.

    A series in the powers of `x` takes as many products, and loses all digits where keys repeat.
    """
    inverse = _mask(t, Mask.SAME) - x * _mask(t, Mask.PAIRS)
    for level in range(1, LEVELS):
        inverse = inverse - _times(_times(inverse, x * _mask(t, Mask.PAIRS + level)), inverse)
    return inverse


def one_span(t: Tensors, spec: DeltaSpec, tokens: Queries, head: Scalar, out: Tensor) -> None:
    """From `t.state` to `t.carried_state`.

    A token's correction is its value less what its key finds, which is the old state and the
    corrections before it. So the corrections solve one triangular system.
    """

    def column(x: Tensor, first: int = 0, count: int = SPAN) -> Tensor:
        return pypto.view(x, [count, 1], [first, head])

    width, own = spec.value_dim, state_of(spec, 0, head)
    rule_tiles.for_a_span()
    first = head // spec.group * (2 * spec.key_dim)
    query, key = (
        pypto.view(t.queries_keys, [SPAN, spec.key_dim], [0, first + at])
        for at in (0, spec.key_dim)
    )
    value = pypto.view(t.values, [SPAN, width], [0, head * width])
    state, beta, so_far = own.of(t.state), column(t.gates), column(t.decays)
    # Summed for each pair of tokens: a difference of two long sums would lose digits.
    log_decays = pypto.view(t.gates, [SPAN, 1], [0, head + spec.value_heads])
    between = _times(_mask(t, Mask.SO_FAR), _mask(t, Mask.EARLIER) * log_decays)
    between = pypto.exp(between) * _mask(t, Mask.SO_FAR)

    inverse = _inverse(t, _times(key, key, b_trans=True) * between * beta)
    corrections = _times(inverse, (value - _times(key, state) * so_far) * beta)

    added = _times(key * column(t.decays, SPAN), corrections, a_trans=True)
    kept = pypto.expand_clone(column(t.decays, SPAN - 1, 1), [1, width])
    own.store(state * kept + added, t.carried_state)

    scores = _times(query, key, b_trans=True) * between
    # PyPTO drops a view's valid shape unless it loads that view, as it does a product's result.
    live = Queries(0, SPAN, tokens.live)
    old, new = (
        live.of(_times(*x), 0, width, width) for x in ((query, state), (scores, corrections))
    )
    normed = rms_norm(old * live.of(t.decays, head, 1, 1) + new, t.gated_norm, spec.head_eps)
    gated = normed * _output_gates(t, spec, tokens, head, 1)
    pypto.assemble(round_like(gated, out), [tokens.first, head * width], out)
