"""Recognises RoPE, in halves, on neighbours or as a complex product."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from ..graph import nodes
from ..graph.elements import MOVES, Element, Tracer
from ..graph.indices import Axis, Index
from .attention import is_attention
from .primitives import both_orders, is_projection


class Table(NamedTuple):
    """A cosine or sine. `part` picks the real or imaginary part of a complex table."""

    element: Element
    part: int | None = None


class Rope(NamedTuple):
    """(a, b) -> (a cos - b sin, b cos + a sin). Tables are given for `a` and for `b`."""

    interleaved: bool
    pair: Axis
    cos: tuple[Table, Table]
    sin: tuple[Table, Table]

    def places(self) -> tuple[Index, Index]:
        """Where `a` and `b` stand in a head."""
        return _places(self.pair, self.interleaved)


def _places(pair: Axis, interleaved: bool) -> tuple[Index, Index]:
    return (pair.at * 2, pair.at * 2 + 1) if interleaved else (pair.at, pair.at + pair.size)


def _follows_projection(node: Node, depth: int = 24) -> bool:
    """Tells a query or key from a table: only elementwise work lies between it and a reduction."""
    if "projected" not in node.meta:
        op = nodes.name(node)
        passes = op in MOVES or op in ("add", "mul", "div", "neg", "rms_norm")
        passes |= op in (*nodes.SPLITS, "view_as_complex", "layer_norm")
        inputs = node.all_input_nodes[:1] if op.endswith("_as") else node.all_input_nodes
        node.meta["projected"] = (
            is_projection(node)
            or is_attention(node)
            or op == "sum"
            or (passes and depth > 0 and any(_follows_projection(arg, depth - 1) for arg in inputs))
        )
    return node.meta["projected"]


class _Term(NamedTuple):
    factor: float
    x: Element
    table: Table


def _data_and_table(tracer: Tracer, e: Element) -> tuple[Element, Element] | None:
    for x, table in both_orders(tracer.pair(e, "mul")):
        if _follows_projection(x.node) and not _follows_projection(table.node):
            return x, table
    return None


def _complex_terms(tracer: Tracer, e: Element) -> list[_Term]:
    """One part of view_as_complex(x) * table."""
    part = e.at[-1]
    found = _data_and_table(tracer, tracer.source(e.moved(e.node.all_input_nodes[0], -1)))
    if part.terms or found is None or tracer.op(found[0]) != "view_as_complex":
        return []
    (node, at), table = found
    if not nodes.value(table.node).is_complex():
        return []
    real, imaginary = (
        tracer.source(Element(node.all_input_nodes[0], (*at, Index(i)))) for i in (0, 1)
    )
    if part.offset == 0:
        return [_Term(1, real, Table(table, 0)), _Term(-1, imaginary, Table(table, 1))]
    return [_Term(1, imaginary, Table(table, 0)), _Term(1, real, Table(table, 1))]


def _terms(tracer: Tracer, e: Element) -> list[_Term]:
    """`e` as a sum of two products of a projected element and a table."""
    e = tracer.source(e)
    if tracer.op(e) == "view_as_real":
        return _complex_terms(tracer, e)
    terms = []
    signs = (1, -1 if tracer.op(e) == "sub" else 1)
    for sign, side in zip(signs, tracer.pair(e, "add", "sub") or (), strict=False):
        outer, product = tracer.scaled(side)
        if found := _data_and_table(tracer, product):
            inner, x = tracer.scaled(found[0])
            negated = tracer.op(found[1]) == "neg"
            table = tracer.input(found[1]) if negated else found[1]
            terms.append(_Term(sign * outer * inner * (-1 if negated else 1), x, Table(table)))
    return terms


def rotations(
    tracer: Tracer, e: Element, axis: Axis, inverse: bool = False
) -> Iterator[tuple[Rope, Element, Element]]:
    """Each reading of `e` as a rotation along `axis`, with its inputs `a` and `b`.

    It is RoPE only if those stand at `places()` in the projection, which the caller checks. An
    `inverse` rotation is by the negated sines, which is to swap the roles of `a` and `b`.
    """
    if not isinstance(axis.size, int) or axis.size % 2:
        return
    pair, order = Axis("pair", axis.size // 2), -1 if inverse else 1
    for interleaved in (False, True):
        places = _places(pair, interleaved)[::order]
        first, second = (_terms(tracer, e.replace(axis, at)) for at in places)
        if sorted(term.factor for term in first) != [-1, 1] or [t.factor for t in second] != [1, 1]:
            continue
        minus_b, a = sorted(first, key=lambda term: term.factor)
        tables = {term.x: term.table for term in second}
        if tables.keys() == {a.x, minus_b.x} and len(tables) == 2:
            cos, sin = (a.table, tables[minus_b.x]), (minus_b.table, tables[a.x])
            if inverse:
                yield Rope(interleaved, pair, cos[::-1], sin[::-1]), minus_b.x, a.x
            else:
                yield Rope(interleaved, pair, cos, sin), a.x, minus_b.x
