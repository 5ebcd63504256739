"""Recognises the gated delta rule, for one token or in chunks, by its formulas."""

from dataclasses import dataclass
from typing import NamedTuple

from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...graph.indices import Axis, Index
from ...patterns.primitives import need
from ...patterns.terms import (
    Bound,
    Term,
    causal,
    exp,
    padded,
    running_total,
    solution,
    total,
    variable,
)


class Axes(NamedTuple):
    batch: Axis
    token: Axis
    key_head: Axis
    group: Axis
    key_dim: Axis
    value_dim: Axis

    @property
    def head(self) -> Index:
        return self.key_head.at * self.group.size + self.group.at

    @property
    def heads(self) -> int:
        return int(self.key_head.size * self.group.size)

    @property
    def channels(self) -> tuple[Index, Index, Index]:
        """Where a query's, a key's and a value's element are convolved."""
        keys = self.key_head.size * self.key_dim.size
        query = self.key_head.at * self.key_dim.size + self.key_dim.at
        return query, query + keys, self.head * self.value_dim.size + self.value_dim.at + 2 * keys

    @property
    def rows(self) -> list[Axis]:
        return [self.batch, self.token]


@dataclass(frozen=True)
class Rule:
    """`bound` has q, k, v, beta and g, the log of the decay. The state goes `first` to `last`."""

    bound: Bound
    first: Element
    last: Term


def _inputs(axes: Axes) -> list[Term]:
    outer = axes.batch, axes.token, axes.key_head, axes.group
    own = {"q": [axes.key_dim], "k": [axes.key_dim], "v": [axes.value_dim], "beta": [], "g": []}
    return [variable(name, *outer, *rest) for name, rest in own.items()]


def _state(axes: Axes, chunk: int) -> Term:
    return variable(f"state{chunk}", axes.batch, *axes[2:])


def in_one_step(tracer: Tracer, out: Element, axes: Axes) -> Rule:
    (q, k, v, beta, g), d = _inputs(axes), axes.key_dim
    decayed = exp(g) * _state(axes, 0)
    state = decayed + (v - total(d, decayed * k)) * beta * k
    bound = total(d, state * q).match(tracer, out, {}) if axes.token.size == 1 else None
    bound = need(bound, "the recurrence is not a step of the gated delta rule", out)
    return Rule(bound, bound["state0"], state)


def _chunk(axes: Axes, row: Axis, size: int, chunk: int, chunks: int) -> tuple[Term, Term]:
    """What the chunk's tokens read, over `row`, and the state after it."""
    (q, k, v, beta, g), d, state = _inputs(axes), axes.key_dim, _state(axes, chunk)
    j, m, n, step = (Axis(name, size) for name in ("j", "m", "n", "step"))

    def of(x: Term, token: Axis) -> Term:
        return padded(x, axes.token, token.at + chunk * size, chunks * size)

    def decay(until: Index) -> Term:
        return running_total(step, of(g, step), until)

    def between(late: Axis, early: Axis) -> Term:
        return exp(causal(decay(late.at) - decay(early.at), late, early))

    def solved(right: Term) -> Term:
        system = total(d, of(k, m) * of(beta, m) * of(k, n)) * between(m, n)
        return solution(system, m, n, right * of(beta, m), j.at)

    written = solved(of(v, m)) - total(d, solved(of(k, m) * exp(decay(m.at))) * state)
    earlier = total(d, of(q, row) * exp(decay(row.at)) * state)
    within = total(j, total(d, of(q, row) * of(k, j)) * between(row, j) * written)
    whole = decay(Index(size - 1))
    after = exp(whole) * state + total(j, exp(whole - decay(j.at)) * of(k, j) * written)
    return earlier + within, after


def in_chunks(tracer: Tracer, out: Element, axes: Axes, chunks: int, size: int) -> Rule:
    """Tokens past the last are zeros, which neither decay the state nor write to it."""
    detail, out = "the recurrence is not the gated delta rule in chunks", tracer.source(out)
    # A single token's index has no axis that could be made to run over a chunk.
    row = Axis("row", 1 if axes.token.size == 1 else size)
    places = zip(out.at, nodes.shape(out.node), strict=True)
    need(row.size == 1 or (axes.token.at, chunks * size) in places, detail, out)
    bound, after = dict[str, Element](), None
    for chunk in range(chunks):
        read, state = _chunk(axes, row, size, chunk, chunks)
        rows = out.replace(axes.token, row.at + chunk * size)
        bound = {**need(read.match(tracer, rows, bound), detail, out)}
        if after is not None:
            need(after.match(tracer, bound[f"state{chunk}"], bound), detail, out)
        after = state
    return Rule(bound, bound["state0"], need(after, detail, out))
