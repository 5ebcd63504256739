"""Recognises which entries a token sees: those of all closed groups, or an indexer's choice."""

import math
from dataclasses import dataclass

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.functions import Min

from ...graph.elements import Element, Tracer
from ...graph.formulas import Formulas, of_index
from ...graph.indices import Axis
from ...patterns.attention import Axes
from ...patterns.choices import (
    Along,
    Top,
    filled_where,
    is_filled,
    members,
    product,
    top_indices,
    top_values,
)
from ...patterns.primitives import mismatch, need
from ...patterns.rope import Rope
from .compressor import Compressor, compressor
from .reading import Projection, float_projection, projection, turned_tail

_OPEN = "the entries that a token may see are not those of its closed groups"


@dataclass(frozen=True)
class Indexer:
    """The `top_k` entries by the sum over heads of weight * relu(query . key)."""

    query: Projection
    rope: Rope
    weights: Projection
    keys: Compressor
    top_k: int


def _check_hidden(hidden: Element, main: Compressor) -> None:
    """Padding must see no entry, and a real token just those of closed groups."""
    counts, entry = main.counts, of_index(main.axes[1].at)
    wanted = entry >= sympy.floor((counts.before + 1) / main.grouping.rate)
    found = counts.if_real(hidden)
    is_same = found.is_Relational and found.canonical == wanted.canonical
    need(is_same and counts.if_padding(hidden) is sympy.true, _OPEN, hidden)


def _top(tracer: Tracer, chosen: Along, entry: Axis) -> tuple[Top, int]:
    """The top-k whose places `chosen` holds, with a place past the end for a score of -inf."""
    formulas, (e, place) = Formulas(tracer), chosen
    where = formulas.of(e)
    tops = {
        which: (symbol, top)
        for symbol, element in formulas.elements.items()
        for which in (top_values, top_indices)
        if (top := which(tracer, element, place, entry.name))
    }
    detail = "the entries that a token sees are not a top-k without the hidden ones"
    need(len(tops) == 2, detail, e)
    (score, top), (index, other) = tops[top_values], tops[top_indices]
    some = sympy.Dummy(integer=True, nonnegative=True)
    finite = where.subs({score: sympy.Dummy(real=True), index: some}).subs(some < entry.size, True)
    is_exact = finite == some and where.subs(score, -sympy.oo) == entry.size
    limits = set(place.size.args) - {entry.size} if isinstance(place.size, Min) else {place.size}
    top_k = sympy.sympify(limits.pop())
    need(
        is_exact and top == other and top.axis == entry and not limits and top_k.is_Integer,
        detail,
        e,
    )
    return top, int(top_k)


def _indexer(tracer: Tracer, chosen: Along, axes: Axes, main: Compressor) -> Indexer:
    entry = main.axes[1]
    top, top_k = _top(tracer, chosen, entry)
    scores, hidden = need(filled_where(tracer, top.scores, -math.inf), _OPEN, top.scores)
    _check_hidden(hidden, main)
    detail = "the indexer's scores are not a weighted sum over heads of relu(query . key)"
    total = need(product(tracer, scores, "index_head"), detail, scores)
    for sides in total.orders():
        (first, cut), (second, weights) = map(tracer.scaled, sides)
        dot = tracer.op(cut) == "relu" and product(tracer, tracer.input(cut), "index_d")
        if not dot or first * second <= 0:  # any positive factor leaves the order as it is
            continue
        head, d = total.axis, dot.axis
        keys = compressor(tracer, dot.right, axes, entry, d, main.counts)
        need(keys.grouping == main.grouping, "the indexer groups tokens differently", keys.norm.x)
        query, rope = turned_tail(tracer, dot.left, d, "the indexer's queries")
        feature, count = head.at * d.size + d.at, head.size * d.size
        return Indexer(
            projection(tracer, query, feature, count, "rank", "the indexer's queries"),
            rope,
            float_projection(tracer, weights, head.at, head.size, "width", "the indexer's weights"),
            keys,
            top_k,
        )
    raise mismatch(detail, scores)


def selection(tracer: Tracer, bias: Element, axes: Axes, main: Compressor) -> Indexer | None:
    """`bias` is added to the scores of `main`'s entries. None if it shows all closed groups."""
    shown, hidden = need(filled_where(tracer, bias, -math.inf), _OPEN, tracer.source(bias))
    need(is_filled(tracer, shown, 0), "the scores of the entries have a bias", shown)
    is_negated = tracer.op(hidden) in ("bitwise_not", "logical_not")
    if is_negated and (chosen := members(tracer, tracer.input(hidden), main.axes[1], "chosen")):
        return _indexer(tracer, chosen, axes, main)
    _check_hidden(hidden, main)
    return None


def _holds_the_same(a: Node, b: Node) -> bool:
    first, second = (node.meta["example"]() for node in (a, b))
    return first.dtype == second.dtype and (first.is_meta or torch.equal(first, second))


def twin_inputs(main: Compressor, rope: Rope, indexer: Indexer) -> list[tuple[Node, Node]]:
    """The pairs of graph inputs that must stay equal for the indexer's RoPE to be attention's.

    Modules keep their own copies of the frequencies, and the op has one table for them all.
    """
    formulas, twins = main.counts.formulas, list[tuple[Node, Node]]()
    tables = [
        (a.pair == b.pair, first, second)
        for a, b in ((rope, indexer.rope), (main.rope, indexer.keys.rope))
        for first, second in zip((*a.cos, *a.sin), (*b.cos, *b.sin), strict=True)
    ]
    for is_as_wide, first, second in tables:
        ours, theirs = formulas.of(first.element), formulas.of(second.element)
        apart = [
            (symbol, formulas.elements[symbol])
            for x, y in ((ours, theirs), (theirs, ours))
            for symbol in (x.free_symbols - y.free_symbols) & formulas.elements.keys()
            if "example" in formulas.elements[symbol].node.meta
        ]
        if len(apart) == 2:
            (old, x), (new, y) = apart
            if x.at == y.at and _holds_the_same(x.node, y.node):
                ours = ours.subs(old, new)
                twins.append((x.node, y.node))
        is_same = is_as_wide and ours == theirs and first.part == second.part
        need(is_same, "the indexer's RoPE is not attention's", second.element)
    return twins
