"""Attention of all heads to a token's window and to compressed entries, with a sink for each head.

`t.window_rows` is int32 [tokens, n]: the window's rows of `latent_cache`, the latest first.
`t.window_bias` is the mask at those positions.
"""

from functools import partial
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from ..spec import KernelSpec
from . import tiles
from .attention import Softmax
from .paged_rows import Heads, gather
from .pieces import round_like, widen
from .tails import Tail
from .tensors import Rows, Scalar, Tensors, least, most


class Entries(NamedTuple):
    """A token attends to the first of `rows`: one for each closed group, and `limit` at most."""

    rows: Tensor  # int32 [tokens or sequences, a whole number of stretches]
    by_token: bool
    limit: Scalar
    stretch: int


class _Turn(NamedTuple):
    """`size` columns of a tensor of rows, from `corner`, of which `live` count."""

    corner: list[Scalar]
    size: int
    live: Scalar

    def of(self, x: Tensor) -> Tensor:
        return pypto.view(x, [1, self.size], self.corner, valid_shape=[1, self.live])


def _scores(t: Tensors, heads: Heads, cache: Tensor, rows: Tensor, turn: _Turn) -> Tensor:
    """Each product gathers its own operand, so it waits for no copy of the rows."""
    heads.for_keys()
    scores = heads.scores(gather(t, cache, turn.of(rows), True))
    # Without this view, PyPTO puts a product of several tiles in one task with the softmax.
    valid = [scores.shape[0], turn.live]
    return pypto.view(scores, scores.shape, [0, 0], valid_shape=valid) * heads.spec.scale


def _mix(t: Tensors, heads: Heads, cache: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    weights = round_like(weights, cache)
    heads.for_values()
    return pypto.matmul(weights, gather(t, cache, rows, False), DT_FP32)


def _absorb_window(t: Tensors, heads: Heads, token: Scalar) -> None:
    live = least(most(t.lengths[token, 0], 1), heads.spec.window)
    turn = _Turn([token, 0], t.window_rows.shape[1], live)
    mix = partial(_mix, t, heads, t.latent_cache, turn.of(t.window_rows))
    scores = _scores(t, heads, t.latent_cache, t.window_rows, turn)
    if "window_bias" in vars(t):
        scores += turn.of(t.window_bias)
    heads.softmax.absorb(scores, mix, first=True)


def _count(t: Tensors, entries: Entries, token: Scalar) -> Scalar:
    return least(t.closed[token, 0], entries.limit)


def _absorb_entries(t: Tensors, heads: Heads, entries: Entries, token: Scalar, at: Scalar) -> None:
    live = least(_count(t, entries, token) - at, entries.stretch)
    turn = _Turn([token if entries.by_token else t.sequences[token, 0], at], entries.stretch, live)
    mix = partial(_mix, t, heads, t.entry_cache, turn.of(entries.rows))
    heads.softmax.absorb(_scores(t, heads, t.entry_cache, entries.rows, turn), mix, first=False)


def _store(t: Tensors, softmax: Softmax, token: Scalar, attended: Tensor) -> None:
    """A sink takes its share of the weight and adds nothing. The values' RoPE is undone."""
    total = softmax.total + pypto.exp(widen(t.sinks) - softmax.peak)
    mixed = softmax.sums / pypto.maximum(total, 0.5)
    Tail.of(t, Rows(token, 1)).store(mixed, token * mixed.shape[0], 0, attended, back=True)


def attend(
    t: Tensors, spec: KernelSpec, query: Tensor, entries: Entries | None, attended: Tensor
) -> None:
    """query, attended: [tokens * heads, width]

    The first turn takes the window, and each later one a stretch of entries. A barrier must lie
    between this and the writes to the caches.
    """
    tokens, width = t.lengths.shape[0], query.shape[1]
    for token in pypto.loop(tokens, name="attention", idx_name="token"):
        sees, turns = least(most(t.lengths[token, 0], 0), 1), 1
        if entries is not None:
            turns += (_count(t, entries, token) + entries.stretch - 1) // entries.stretch
        softmax = Softmax(spec.heads, spec.heads, width)
        for turn in pypto.loop(sees * turns, name="context", idx_name="context"):
            first = entries is None or bool(pypto.cond(pypto.is_loop_begin(turn)))
            last = entries is None or bool(pypto.cond(pypto.is_loop_end(turn)))
            pypto.set_semantic_label("attention")
            heads = Heads(spec, [Rows(token, 1).times(spec.heads).of(query)], softmax)
            if first or entries is None:
                _absorb_window(t, heads, token)
            else:
                _absorb_entries(t, heads, entries, token, (turn - 1) * entries.stretch)
            if last:
                _store(t, softmax, token, attended)
            del heads  # PyPTO writes to memory whatever outlives the turn
        for _ in pypto.loop(1 - sees, name="nothing_seen", idx_name="nothing_seen"):
            tiles.for_columns(spec.heads, width)
            zeros = round_like(pypto.full([spec.heads, width], 0.0, DT_FP32), attended)
            Rows(token, 1).times(spec.heads).store(zeros, attended)
