"""Recognises the lightning indexer: its scores, and the cache of its keys."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import sympy

from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...graph.elements import Element, Rows, Tracer
from ...graph.formulas import of_index
from ...graph.indices import Axis, Index
from ...patterns.attention import Axes
from ...patterns.cache import CacheWrite, indexed_write
from ...patterns.choices import Product, filled_where, is_filled, product
from ...patterns.counts import Counts
from ...patterns.primitives import Linear, linear, mismatch, need, parameter
from ...patterns.rope import Rope
from .prolog import Prolog, T, turn
from .selection import Selection

_POINTWISE = ("cos", "sin", "mul")


class LayerNorm(NamedTuple):
    projection: Linear
    weight: Rows
    bias: Rows
    eps: float


@dataclass(frozen=True)
class Indexer:
    """A real token's key goes to the row of `cache` that its count names."""

    selection: Selection
    query: Linear
    key: LayerNorm
    weights: Linear
    cache: CacheWrite
    counts: Counts


def _are_equal(tracer: Tracer, a: Element, b: Element) -> bool:
    """Also if they are one function of equal elements, as the halves of RoPE's tables are."""
    a, b = tracer.source(a), tracer.source(b)
    if a == b or a.node is not b.node or tracer.op(a) not in _POINTWISE:
        return a == b
    args = filter(nodes.is_tensor, a.node.all_input_nodes)
    return all(_are_equal(tracer, a.operand(arg), b.operand(arg)) for arg in args)


def _turned_start(
    tracer: Tracer, e: Element, d: Axis, rope: Rope, read: Callable[[Element, Index], T | None]
) -> T:
    """What `read` finds, if `e` is that with attention's RoPE on its first elements along `d`."""
    turned, plain = Axis("turned", 2 * rope.pair.size), Axis("plain", d.size - 2 * rope.pair.size)
    need(plain.size >= 0, "the indexer's heads are narrower than RoPE", e)
    found = turn(tracer, e.replace(d, turned.at), turned, read, "the indexer's heads")
    tables = zip((*rope.cos, *rope.sin), (*found.rope.cos, *found.rope.sin), strict=True)
    is_same = all(a.part == b.part and _are_equal(tracer, a.element, b.element) for a, b in tables)
    need(is_same and not found.neighbours, "the indexer's RoPE is not attention's, in halves", e)
    rest = plain.at + turned.size
    if plain.size and read(tracer.source(e.replace(d, rest)), rest) != found.source:
        raise mismatch("the parts of the indexer's heads are not of one projection", e)
    return found.source


def _layer_norm(tracer: Tracer, e: Element, at: Index, d: Axis) -> LayerNorm | None:
    if tracer.op(e) != "layer_norm" or e.at[-1] != at or nodes.shape(e.node)[-1] != d.size:
        return None
    x, over, *affine, eps, _ = nodes.arguments(e.node).values()
    if len(over) != 1 or not all(affine):
        return None
    weight, bias = (parameter(tracer, Element(each, (d.at,)), d.at, d.size) for each in affine)
    projection = linear(tracer, e.moved(x, -1, d.at), d.at, d.size)
    return LayerNorm(projection, weight, bias, eps) if projection and weight and bias else None


def _cached(
    tracer: Tracer, keys: Element, axes: Axes, candidate: Axis, d: Axis
) -> tuple[CacheWrite, Counts]:
    """A step's real keys are first packed together, and then stored after the earlier ones."""
    write, group, indices = indexed_write(tracer, keys, axes.batch, candidate, d)
    packed, at = tracer.source(write.new), (axes.batch.at, axes.token.at, d.at)
    if tracer.op(packed) == "scatter_add" and packed.at == (axes.batch.at, group.at, d.at):
        room, dim, places, rows = nodes.arguments(packed.node).values()
        shapes = {nodes.shape(places), nodes.shape(rows), (*(a.size for a in axes.rows), d.size)}
        masked = len(shapes) == 1 and filled_where(tracer, Element(rows, at), 0)
        if masked and dim % 3 == 1 and is_filled(tracer, Element(room, packed.at), 0):
            counts = Counts(tracer, masked[1], axes)
            start, cases = counts.closed_before(1), (counts.if_real, counts.if_padding)
            place, own = (
                counts.before - start,
                [of_index(axes.batch.at), start + of_index(group.at)],
            )
            if (
                [case(masked[1]) for case in cases] == [sympy.false, sympy.true]
                and counts.if_real(Element(places, at)) in (place, sympy.Max(place, 0))
                and list(map(counts.formulas.of, indices)) in ([], own)
            ):
                return replace(write, new=masked[0]), counts
    detail = "the indexer's keys are not cached in the order of their counts"
    raise DeclinedError(Reason.CACHE, detail, nodes.source_line(packed.node))


def _scores(tracer: Tracer, scores: Element) -> tuple[Element, Axis, Product]:
    """The heads' weights, their axis, and the products that they weigh."""
    total = product(tracer, scores, "index_head")
    for sides in total.orders() if total else ():
        (first, cut), (second, weights) = map(tracer.scaled, sides)
        inner, dot = tracer.scaled(tracer.input(cut)) if tracer.op(cut) == "relu" else (0, cut)
        # A positive factor leaves the order as it is.
        if total and inner > 0 < first * second and (found := product(tracer, dot, "index_d")):
            return weights, total.axis, found
    raise mismatch("the indexer's scores are not a weighted sum of relu(query . key)", scores)


def indexer(tracer: Tracer, found: Selection, axes: Axes, prolog: Prolog) -> Indexer:
    if found.candidate.size != axes.position.size:
        raise DeclinedError(Reason.CACHE, "the indexer's cache is not as long as attention's")
    weights, head, dot = _scores(tracer, found.scores)
    queries, keys, d = dot
    if queries.depends_on(found.candidate):
        queries, keys = keys, queries
    cache, counts = _cached(tracer, keys, axes, found.candidate, d)

    def projected(e: Element, at: Index) -> Linear | None:
        return linear(tracer, e, head.at * d.size + at, head.size * d.size)

    query = _turned_start(tracer, queries, d, prolog.rope, projected)
    key = _turned_start(tracer, cache.new, d, prolog.rope, partial(_layer_norm, tracer, d=d))
    weighing = linear(tracer, weights, head.at, head.size)
    if not weighing or not weighing.is_float or query.weight.bias or key.projection.weight.bias:
        raise mismatch("the indexer has a bias, or head weights that are not a projection", weights)
    x = prolog.kv_low.down.x
    if (query.x, key.projection.x, weighing.x) != (prolog.q_up.x, x, x):
        raise mismatch("the indexer and attention read different inputs", weights)
    return Indexer(found, query, key, weighing, cache, counts)
