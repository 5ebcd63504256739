"""A formula in index notation, which an element either computes or does not.

Sums may be written either way round, and products in any order and grouping. A sum over an axis may
be a matrix product. Axes that a formula does not name, such as the batch, stay in the element.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import Axis, Index
from .choices import filled_where, product
from .primitives import both_orders

Bound = Mapping[str, Element]  # what each variable stands for
Readings = Iterator[Bound]


@dataclass(frozen=True)
class Term:
    """`read` gives each way to add to what is bound, such that a source element is the term."""

    read: Callable[[Tracer, Element, Bound], Readings]
    factors: tuple["Term", ...] = ()

    def match(self, tracer: Tracer, e: Element, bound: Bound) -> Bound | None:
        return next(_all(tracer, [(self, e)], bound), None)

    def __add__(self, other: "Term") -> "Term":
        def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
            for a, b in both_orders(tracer.pair(e, "add")):
                yield from _all(tracer, [(self, a), (other, b)], bound)

        return Term(read)

    def __sub__(self, other: "Term") -> "Term":
        def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
            if pair := tracer.pair(e, "sub"):
                yield from _all(tracer, [(self, pair[0]), (other, pair[1])], bound)

        return Term(read)

    def __mul__(self, other: "Term") -> "Term":
        factors = (*(self.factors or [self]), *(other.factors or [other]))
        return Term(lambda tracer, e, bound: _multiplied(tracer, factors, [e], bound), factors)


def _all(tracer: Tracer, pairs: Sequence[tuple[Term, Element]], bound: Bound) -> Readings:
    if not pairs:
        yield bound
        return
    (term, e), *rest = pairs
    for more in term.read(tracer, tracer.source(e), bound):
        yield from _all(tracer, rest, more)


def _factorings(tracer: Tracer, parts: list[Element], count: int) -> Iterator[list[Element]]:
    """The product of `parts` as `count` factors."""
    if len(parts) == count:
        yield parts
    for i, part in enumerate(parts if len(parts) < count else ()):
        if pair := tracer.pair(part, "mul"):
            rests = _factorings(tracer, [*pair, *parts[i + 1 :]], count - i)
            yield from ([*parts[:i], *rest] for rest in rests)


def _in_any_order(
    tracer: Tracer, terms: Sequence[Term], parts: list[Element], bound: Bound
) -> Readings:
    if not terms:
        yield bound
    for i, part in enumerate(parts):
        for more in terms[0].read(tracer, part, bound):
            yield from _in_any_order(tracer, terms[1:], parts[:i] + parts[i + 1 :], more)


def _multiplied(
    tracer: Tracer, factors: Sequence[Term], parts: list[Element], bound: Bound
) -> Readings:
    for factoring in _factorings(tracer, parts, len(factors)):
        yield from _in_any_order(tracer, factors, factoring, bound)


def variable(name: str, *axes: Axis) -> Term:
    """Any element that depends on no other axes, and the same one wherever the name stands."""

    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        if bound.get(name, e) == e and all(axis in axes for at in e.at for axis, _ in at.terms):
            yield {**bound, name: e}

    return Term(read)


def exp(x: Term) -> Term:
    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        if tracer.op(e) == "exp":
            yield from x.read(tracer, tracer.input(e), bound)

    return Term(read)


def total(axis: Axis, x: Term) -> Term:
    """The sum of the product `x` along `axis`."""

    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        found = None if e.depends_on(axis) else product(tracer, e, axis.name)
        if found and found.axis == axis:
            sides = [tracer.source(found.left), tracer.source(found.right)]
            yield from _multiplied(tracer, x.factors, sides, bound)

    return Term(read)


def running_total(axis: Axis, x: Term, last: Index) -> Term:
    """The sum of `x` along `axis`, up to and including `last`."""

    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        if tracer.op(e) == "cumsum" and not e.depends_on(axis):
            terms, dim, dtype = nodes.arguments(e.node).values()
            if dtype is None and (e.at[dim], nodes.shape(terms)[dim]) == (last, axis.size):
                yield from _all(tracer, [(x, e.moved(terms, dim, axis.at))], bound)

    return Term(read)


def causal(x: Term, row: Axis, column: Axis) -> Term:
    """`x`, or minus infinity where the column is past the row."""

    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        kept, mask = filled_where(tracer, e, -math.inf) or (e, None)
        if (
            mask
            and tracer.op(mask) == "triu"
            and nodes.arguments(mask.node)["diagonal"] == 1
            and mask.at[-2:] == (row.at, column.at)
            and tracer.op(tracer.input(mask)) in ("ones", "new_ones", "ones_like")
        ):
            yield from x.read(tracer, kept, bound)

    return Term(read)


def solution(lower: Term, row: Axis, column: Axis, right: Term, at: Index) -> Term:
    """y[at], where y[row] + the sum of lower * y[column] over earlier columns is `right`."""

    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        if tracer.op(e) != "linalg_solve_triangular" or e.depends_on(row, column):
            return
        matrix, sides, *how = nodes.arguments(e.node).values()
        is_unit_lower = how == [False, True, True]
        if is_unit_lower and (e.at[-2], nodes.shape(e.node)[-2]) == (at, row.size):
            entry = Element(e.node, (*e.at[:-2], row.at, column.at)).operand(matrix)
            side = e.moved(e.node, -2, row.at).operand(sides)
            yield from _all(tracer, [(lower, entry), (right, side)], bound)

    return Term(read)


def padded(x: Term, own: Axis, at: Index, length: int) -> Term:
    """Element `at` of `x`, which is over `own` and is followed by zeros up to `length`."""

    def read(tracer: Tracer, e: Element, bound: Bound) -> Readings:
        if tracer.op(e) != "pad":
            return
        short, amounts, mode, value = nodes.arguments(e.node).values()
        *others, _ = map(nodes.integer, amounts)
        dim = -len(amounts) // 2
        found = e.at[dim], nodes.shape(short)[dim], nodes.shape(e.node)[dim]
        if mode == "constant" and not value and not any(others) and found == (at, own.size, length):
            yield from _all(tracer, [(x, e.moved(short, dim, own.at))], bound)

    return Term(read)
