"""Recognises how a token's experts are chosen and weighted."""

import math
from dataclasses import dataclass

from ..graph import nodes
from ..graph.elements import Element, Rows, Tracer
from ..graph.indices import Axis
from .choices import covers, filled_where, is_top, members, summed, top_indices, top_values
from .primitives import Linear, both_orders, linear, mismatch, parameter

_TINY = 1e-20  # what the ops add to the sum of the weights


@dataclass(frozen=True)
class Choice:
    """Top-k of the scores plus `bias`, within the best `top_groups` of `groups`."""

    bias: Rows | None = None
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Routing:
    """A token has an expert for each `slot`. An Element as `choice` names them outright."""

    router: Linear
    scoring: str
    slot: Axis
    choice: Choice | Element
    normalize: bool
    scale: float


def _normalised(tracer: Tracer, e: Element, slot: Axis) -> Element | None:
    """x, if `e` is x over its sum along `slot`."""
    if (pair := tracer.pair(e, "div")) is None:
        return None
    x, total = pair
    if tracer.op(total) == "add" and total.node.args[1] == _TINY and not total.node.kwargs:
        total = tracer.input(total)
    return x if summed(tracer, total, slot.name) == (x, slot) else None


def _picked(tracer: Tracer, weight: Element, expert: Element, slot: Axis) -> tuple[Element, Axis]:
    """The scores of all experts, of which `weight` is that of `expert`."""
    if tracer.op(weight) == "gather":
        scores, dim, index, _ = nodes.arguments(weight.node).values()
        axis = Axis("expert", nodes.shape(scores)[dim])
        all_scores = tracer.source(weight.moved(scores, dim, axis.at))
        if tracer.source(Element(index, weight.at)) == expert and not all_scores.depends_on(slot):
            return all_scores, axis
    values = top_values(tracer, weight, slot, "expert")
    if values and values == top_indices(tracer, expert, slot, "expert"):
        return values.scores, values.axis
    raise mismatch("the experts are not weighted by their own scores", weight)


def _scoring(tracer: Tracer, scores: Element, axis: Axis) -> tuple[str, Element]:
    """The function, as the ops name it, and the logits."""
    op, args = tracer.op(scores), list(scores.node.args)
    if op == "sigmoid":
        return op, tracer.input(scores)
    if op in ("softmax", "_softmax") and isinstance(args[1], int) and covers(scores, args[1], axis):
        return "softmax", tracer.input(scores)
    if op == "sqrt" and tracer.op(inner := tracer.input(scores)) == "softplus":
        _, beta, threshold = nodes.arguments(inner.node).values()
        if beta == 1 and threshold >= 20:
            return "sqrt_softplus", tracer.input(inner)
    raise mismatch(f"the router's scores come from {op or 'an unknown function'}", scores)


def _top_groups(
    tracer: Tracer, choice: Element, left_out: Element, axis: Axis, groups: int
) -> int | None:
    """How many groups are kept, if the rest are `left_out` by the sum of their best two."""
    group, member = Axis("group", groups), Axis("member", axis.size // groups)
    expert = group.at * member.size + member.at
    if tracer.op(left_out) not in ("bitwise_not", "logical_not"):
        return None
    kept = members(tracer, tracer.input(left_out.replace(axis, expert)), group, "kept")
    ranked = kept and top_indices(tracer, *kept, group.name)
    if not kept or not ranked or ranked.axis != group:
        return None
    two = summed(tracer, ranked.scores, "best")
    best = two and two.axis.size == 2 and top_values(tracer, *two, member.name)
    if best and best.axis == member and best.scores == tracer.source(choice.replace(axis, expert)):
        return kept.axis.size
    return None


def _choice(tracer: Tracer, expert: Element, slot: Axis, scores: Element, axis: Axis) -> Choice:
    found = top_indices(tracer, expert, slot, axis.name)
    if found is None or found.axis != axis:
        raise mismatch("the experts are not those with the largest scores", expert)
    ranked, grouping = found.scores, (1, 1)
    if masked := filled_where(tracer, ranked, -math.inf):
        for groups in (n for n in range(1, axis.size) if axis.size % n == 0):
            kept = _top_groups(tracer, *masked, axis, groups)
            if isinstance(kept, int) and slot.size <= kept * axis.size // groups:
                ranked, grouping = masked[0], (groups, kept)
                break
    if ranked == scores:
        return Choice(None, *grouping)
    for unbiased, added in both_orders(tracer.pair(ranked, "add")):
        if unbiased == scores and (bias := parameter(tracer, added, axis.at, axis.size)):
            return Choice(bias, *grouping)
    raise mismatch(
        "experts are not chosen by score and bias, in groups ranked by their best two", ranked
    )


def routing(tracer: Tracer, weight: Element, expert: Element, slot: Axis) -> Routing:
    """`expert` is the number of a token's expert in `slot`, and `weight` multiplies its result."""
    scale, weight = tracer.scaled(weight)
    plain = _normalised(tracer, weight, slot)
    scores, axis = _picked(tracer, plain or weight, expert, slot)
    scoring, logits = _scoring(tracer, scores, axis)
    router = linear(tracer, logits, axis.at, axis.size)
    if router is None or not router.is_plain or not isinstance(slot.size, int):
        raise mismatch("the router is not a projection by a float weight alone", logits)
    choice = _choice(tracer, expert, slot, scores, axis) if is_top(tracer, expert) else expert
    return Routing(router, scoring, slot, choice, plain is not None, scale)
