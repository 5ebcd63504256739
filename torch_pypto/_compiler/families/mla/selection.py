"""Recognises an attention mask that shows just the positions of a top-k.

The candidates are a sequence's real tokens in order, without its padding. A running count of those
tokens tells at which position each stands.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.utils._sympy.functions import Min

from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...graph.indices import Axis
from ...patterns.attention import Axes, Mask
from ...patterns.choices import (
    Along,
    filled_where,
    is_filled,
    members,
    top_indices,
    top_values,
    with_number,
)
from ...patterns.primitives import both_orders, mismatch


class Lookup(NamedTuple):
    """A candidate stands at `offset` plus the last place along `step` whose count is at most it."""

    counts: Element
    step: Axis
    offset: Element


@dataclass(frozen=True)
class Selection:
    """The `top_k` of `scores` along `candidate`, of those that are not `hidden`."""

    scores: Element
    hidden: Element
    candidate: Axis
    top_k: int
    lookup: Lookup


def chosen(tracer: Tracer, mask: Mask | None, axes: Axes) -> Along | None:
    """The positions, over a new axis, if the mask shows those alone."""
    if mask is None or mask != Mask(e := mask.element):
        return None
    if tracer.op(e) == "where" and isinstance(low := e.node.args[-1], float):
        lowest = max(-1e9, torch.finfo(nodes.value(e.node).dtype).min)
        shows = nodes.is_tensor(e.node.args[1]) and is_filled(tracer, tracer.input(e, 1), 0)
        e = tracer.input(e) if shows and low <= lowest else e
    is_boolean = nodes.value(e.node).dtype == torch.bool
    return members(tracer, e, axes.position, "place") if is_boolean else None


def _in_range(tracer: Tracer, e: Element, context: Axis) -> Element | None:
    """p, if `e` is p where that is a position, and otherwise one past the last."""
    if tracer.op(e) in ("to", "_to_copy") and nodes.value(e.node).dtype == torch.int64:
        e = tracer.input(e)
    if tracer.op(e) != "where" or [*map(nodes.is_tensor, e.node.args)] != [True, True, False]:
        return None
    position, is_past = tracer.input(e, 1), nodes.integer(e.node.args[2]) == context.size
    for low, high in both_orders(tracer.pair(tracer.input(e), "__and__", "bitwise_and")):
        bounds = with_number(tracer, low, "ge"), with_number(tracer, high, "lt")
        if is_past and bounds == ((position, 0), (position, context.size)):
            return position
    return None


def _looked_up(tracer: Tracer, e: Element, axes: Axes) -> tuple[Element, Lookup] | None:
    """The candidate whose position `e` is."""
    for before, offset in both_orders(tracer.pair(e, "add")):
        found, amount = with_number(tracer, before, "sub") or (before, 0)
        if amount != 1 or tracer.op(found) != "searchsorted" or any(at.terms for at in offset.at):
            continue
        named = nodes.arguments(found.node)
        counts, is_right = named["sorted_sequence"], named["right"] or named["side"] == "right"
        if is_right and not named["sorter"] and len(nodes.shape(counts)) == len(found.at) == 2:
            step = Axis("step", nodes.shape(counts)[1])
            lookup = Lookup(tracer.source(found.moved(counts, 1, step.at)), step, offset)
            if found.at[0] == axes.batch.at:
                return tracer.source(Element(named["self"], found.at)), lookup
    return None


def _unpadded(tracer: Tracer, e: Element, place: Axis) -> Along:
    """Without the -1s that fill up a top-k of too few candidates."""
    if tracer.op(e) == "pad" and e.at[-1] == place.at:
        x, widths, mode, value = nodes.arguments(e.node).values()
        if (len(widths), widths[0], mode, value) == (2, 0, "constant", -1):
            fewer = Axis(place.name, nodes.shape(x)[-1])
            return Along(tracer.source(e.moved(x, -1, fewer.at)), fewer)
    return Along(e, place)


def selection(tracer: Tracer, positions: Along, axes: Axes) -> Selection:
    position = _in_range(tracer, positions.element, axes.position)
    if not position or not (found := _looked_up(tracer, position, axes)):
        raise mismatch("the positions that a token sees are not looked up by count", positions[0])
    e, place = _unpadded(tracer, found[0], positions.axis)
    index, is_hidden = filled_where(tracer, e, -1) or (e, e)
    score, lowest = with_number(tracer, is_hidden, "eq") or (e, 0)
    top = top_indices(tracer, index, place, "candidate")
    if not top or lowest != -math.inf or top != top_values(tracer, score, place, "candidate"):
        raise mismatch("the tokens that are seen are not a top-k without the hidden ones", e)
    # With fewer candidates than its k, the op takes them all too.
    limits = set(place.size.args) if isinstance(place.size, Min) else {place.size}
    limits = limits - {top.axis.size} or {positions.axis.size}
    masked = filled_where(tracer, top.scores, -math.inf)
    top_k = limits.pop()
    if not masked or limits or not getattr(top_k, "is_Integer", isinstance(top_k, int)):
        raise mismatch("the top-k is not of a fixed number among masked scores", top.scores)
    return Selection(*masked, top.axis, int(top_k), found[1])
