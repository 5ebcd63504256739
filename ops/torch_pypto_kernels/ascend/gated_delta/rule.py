"""The gated delta rule for one value head: of one token on vectors, or of a span in products.

A cache of states is [slots * value_heads * key_dim, value_dim].
"""

from enum import IntEnum

import pypto
from pypto import DT_FP32, Tensor

from ..pieces.rowwise import rms_norm, round_like, silu, widen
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


def _store_gated(
    t: Tensors, spec: DeltaSpec, read: Tensor, tokens: Queries, head: Scalar, out: Tensor
) -> None:
    """read: [tokens, value_dim]"""
    width = spec.value_dim
    column = head * width + spec.channels
    if spec.packed:
        within = head % spec.group * width + (2 * spec.key_dim + spec.group * width)
        column = head // spec.group * spec.packed_width + within
    z = widen(tokens.of(t.projected, column, width, width))
    gated = rms_norm(read, t.gated_norm, spec.head_eps) * silu(z)
    pypto.assemble(round_like(gated, out), [tokens.first, head * width], out)


def one_token(
    t: Tensors,
    spec: DeltaSpec,
    columns: Tensor,
    token: Scalar,
    head: int,
    slots: tuple[Scalar | None, Scalar | None],
    out: Tensor,
) -> None:
    """`columns` is `t.queries_keys` as one column. `slots`: to read and to write, if any.

    PyPTO lets no function both read and write a tensor, so `t.recurrent_before` is the cache again.
    """
    (source, target), width = slots, spec.value_dim
    rule_tiles.for_one_token(spec)
    first = token * (2 * spec.key_width) + head // spec.group * spec.key_dim
    query, key = (Rows(first + at, spec.key_dim).of(columns) for at in (0, spec.key_width))
    key = pypto.expand_clone(key, [spec.key_dim, width])
    value = pypto.view(t.values, [1, width], [token, head * width])
    beta, log_decay = (pypto.view(x, [1, 1], [token, head]) for x in (t.betas, t.log_decays))
    if source is None:
        state = key * (value * beta)
    else:
        decay = pypto.exp(pypto.expand_clone(log_decay, [1, width]))
        state = state_of(spec, source, head).of(t.recurrent_before) * decay
        state = state + key * ((value - pypto.sum(state * key, dim=0, keepdim=True)) * beta)
    if target is not None:
        state_of(spec, target, head).store(state, t.recurrent_cache)
    read = pypto.sum(state * query, dim=0, keepdim=True)
    pypto.set_vec_tile_shapes(1, width)
    _store_gated(t, spec, read, Queries(token, 1, 1), head, out)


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
    first = head // spec.group * spec.key_dim
    query, key = (
        pypto.view(t.queries_keys, [SPAN, spec.key_dim], [0, first + at])
        for at in (0, spec.key_width)
    )
    value = pypto.view(t.values, [SPAN, width], [0, head * width])
    state, beta, so_far = own.of(t.state), column(t.betas), column(t.decays)
    # Summed for each pair of tokens: a difference of two long sums would lose digits.
    between = _times(_mask(t, Mask.SO_FAR), _mask(t, Mask.EARLIER) * column(t.log_decays))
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
    _store_gated(t, spec, old * live.of(t.decays, head, 1, 1) + new, tokens, head, out)
