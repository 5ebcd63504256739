"""Recognises entries that each pool a group of tokens, and the state that is kept for them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...graph.elements import Element, Rows, Tracer
from ...graph.formulas import of_index
from ...graph.indices import Axis, Size
from ...graph.nodes import nearest
from ...patterns.attention import Axes
from ...patterns.cache import CacheWrite, indexed_write
from ...patterns.choices import Product, filled_where, product
from ...patterns.counts import Counts
from ...patterns.primitives import Norm, both_orders, mismatch, need, parameter
from ...patterns.rope import Rope
from .reading import Projection, float_projection, normed, softmax, turned_tail


class Grouping(NamedTuple):
    """A step may close a `group` for every `rate` tokens. `overlap` is 1 if it pools two."""

    group: Axis
    rate: int
    overlap: int


@dataclass(frozen=True)
class Compressor:
    """`entries` has no target if attention reads this step's alone."""

    axes: tuple[Axis, Axis, Axis]  # of the entries
    grouping: Grouping
    counts: Counts
    values: Projection
    gates: Projection
    offsets: Rows
    norm: Norm
    rope: Rope
    state: CacheWrite
    entries: CacheWrite


def _decline(detail: str, node: Node) -> DeclinedError:
    return DeclinedError(Reason.CACHE, detail, nodes.source_line(node))


def _weighted(tracer: Tracer, pooled: Element) -> Product:
    """The values and the logits of their weights."""
    if total := product(tracer, pooled, "member"):
        for values, weights in total.orders():
            if logits := softmax(tracer, weights, total.axis.at, total.axis):
                return Product(values, logits, total.axis)
    raise mismatch("an entry is not a sum under softmax weights", pooled)


def _grouping(pooled: Element, member: Axis, group: Axis) -> tuple[Grouping, Node]:
    """With the node that adds the step's tokens to the state."""
    groups = nearest(pooled.node, lambda node: nodes.name(node) == "unfold")
    if groups is None or nodes.name(state := groups.all_input_nodes[0]) != "scatter_add":
        raise _decline("the tokens of open groups are kept in an unknown way", pooled.node)
    rate = nodes.arguments(groups)["step"]
    need(member.size in (rate, 2 * rate), "an entry pools neither one group nor two", pooled)
    return Grouping(group, rate, member.size // rate - 1), state


def _state_inputs(
    tracer: Tracer, state: Node, axes: Axes, width: Size, grouping: Grouping, known: Counts | None
) -> tuple[list[Projection], Counts]:
    """The values and gates, which each real token puts at its count from the oldest group kept."""
    target, dim, index, rows = nodes.arguments(state).values()
    batch, token, (_, rate, overlap) = *axes.rows, grouping
    shapes = {nodes.shape(index), nodes.shape(rows), (batch.size, token.size, 2 * width)}
    if dim % 3 != 1 or len(shapes) != 1 or nodes.shape(target)[::2] != (batch.size, 2 * width):
        raise _decline("the state does not hold a value and a gate for each token", state)
    column, feature = Axis("column", 2 * width), Axis("feature", width)
    at = batch.at, token.at, column.at
    detail = "padding is not kept out of the groups"
    kept, is_padding = need(filled_where(tracer, Element(rows, at), 0), detail, Element(rows, at))
    counts = known or Counts(tracer, is_padding, axes)
    cases = counts.if_real(is_padding), counts.if_padding(is_padding)
    need(cases == (sympy.false, sympy.true), detail, is_padding)
    place = counts.before - (counts.closed_before(rate) - overlap) * rate
    if counts.if_real(Element(index, at)) not in (place, sympy.Max(place, 0)):
        raise _decline("tokens do not join their groups in the order of their counts", state)
    halves = (kept.replace(column, feature.at + start) for start in (0, width))
    what = "the values and gates that are pooled"
    return [float_projection(tracer, e, feature.at, width, "width", what) for e in halves], counts


def _offsets(
    tracer: Tracer, pooled: Product, state: Node, batch: Axis, d: Axis, by: Grouping, counts: Counts
) -> Rows:
    """The gates' bias for each place in a group. Declines unless the op pools the same members."""
    (group, rate, overlap), found = by, set[Rows | None]()
    place, width = Axis("place", rate), (1 + overlap) * d.size
    for half in range(1 + overlap):
        member, column = place.at + half * rate, d.at + half * d.size
        values, logits = (tracer.source(e.replace(pooled.axis, member)) for e in pooled[:2])
        if half < overlap:
            detail = "the first entry pools a group before it"
            logits, absent = need(filled_where(tracer, logits, -math.inf), detail, logits)
            number, test = (
                counts.closed_before(rate) + of_index(group.at),
                counts.formulas.of(absent),
            )
            need(test in (sympy.Eq(number, 0), sympy.Eq(number * rate, 0)), detail, absent)
        value, gate = (
            Element(state, (batch.at, group.at * rate + member, column + at)) for at in (0, width)
        )
        added = next((b for a, b in both_orders(tracer.pair(logits, "add")) if a == gate), None)
        found.add(parameter(tracer, added, place.at, rate, column) if added else None)
        need(values == value, "an entry does not pool the values of its own group", values)
    offsets = found.pop()
    if found or offsets is None or nodes.shape(offsets.node)[1] != width:
        raise mismatch("an entry's logits are not its tokens' gates plus offsets", pooled.right)
    return offsets


def _extent(node: Node, axis: Axis) -> int:
    """The axis's size as the node has it, on which a guard can be put."""
    return 1 if axis.size == 1 else nodes.value(node).shape[nodes.shape(node).index(axis.size)]


def compressor(
    tracer: Tracer, e: Element, axes: Axes, entry: Axis, d: Axis, counts: Counts | None = None
) -> Compressor:
    """`e` is over the batch, `entry` and `d`. `counts` are those of the layer's other one."""
    entries, group, where = indexed_write(tracer, e, axes.batch, entry, d)
    plain, rope = turned_tail(tracer, entries.new, d, "the entries")
    norm = normed(tracer, plain, d, "the entries")
    pooled = _weighted(tracer, norm.x)
    grouping, state = _grouping(norm.x, pooled.axis, group)
    width = (1 + grouping.overlap) * d.size
    (values, gates), counts = _state_inputs(tracer, state, axes, width, grouping, counts)
    offsets = _offsets(tracer, pooled, state, axes.batch, d, grouping, counts)

    number = counts.closed_before(grouping.rate) + of_index(group.at)
    if where and list(map(counts.formulas.of, where)) != [of_index(axes.batch.at), number]:
        raise _decline("the entries are not cached in the order of their groups", where[1].node)
    groups, tokens = (
        _extent(entries.new.node, group),
        _extent(state.all_input_nodes[-1], axes.token),
    )
    if not guard_scalar(groups * grouping.rate >= tokens):
        raise mismatch("fewer groups are pooled than the step may close", entries.new)
    written = CacheWrite(norm.x, state, state.all_input_nodes[0])
    return Compressor(
        (axes.batch, entry, d),
        grouping,
        counts,
        values,
        gates,
        offsets,
        norm,
        rope,
        written,
        entries,
    )
