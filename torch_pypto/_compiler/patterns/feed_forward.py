"""Recognises a SwiGLU MLP or a mixture of experts, as a function of its input `x`."""

from dataclasses import dataclass, replace

from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import ZERO, Axis
from .attention import behind_moves, is_attention
from .choices import summed
from .experts import Experts, experts, is_result, quantized_experts, share
from .primitives import (
    Linear,
    any_rms_norm,
    both_orders,
    clamped_swiglu,
    linear,
    mismatch,
    under_sigmoid,
)
from .routing import Routing, routing


@dataclass(frozen=True)
class Mlp:
    x: Element  # over `depth`
    depth: Axis
    gate: Linear
    up: Linear
    down: Linear
    limit: float | None

    @property
    def projections(self) -> tuple[Linear, Linear, Linear]:
        return self.gate, self.up, self.down


@dataclass(frozen=True)
class Mixture:
    x: Element  # over `depth`
    depth: Axis
    routing: Routing
    experts: Experts
    shared: Mlp | None
    first_expert: int
    shared_gate: Linear | None = None


def _ends_a_mixer(tracer: Tracer, x: Element) -> bool:
    """Whether the product `x` puts a gate on attention, or on the norm of a few features."""
    sides = tracer.pair(x, "mul") or ()
    own = Axis("own", nodes.shape(x.node)[-1])
    return any(
        is_attention(behind_moves(side.node))
        or any_rms_norm(tracer, side.moved(side.node, -1, own.at), own)
        for side in sides
        if side.at
    )


def mlp(tracer: Tracer, e: Element, width: Axis) -> Mlp | None:
    """None if `e` is not a projection of a product. If it is and is no MLP, says why."""
    down = linear(tracer, e, width.at, width.size)
    if not down or tracer.op(down.x) != "mul" or any_rms_norm(tracer, down.x, down.depth):
        return None
    if _ends_a_mixer(tracer, down.x):
        return None
    if (gated := clamped_swiglu(tracer, down.x)) is None:
        sides = tracer.pair(down.x, "mul") or (down.x,)
        culprit = next((e for e in sides if not tracer.op(e).endswith("linear")), down.x)
        raise mismatch(
            f"the MLP is not SwiGLU: it has {tracer.op(culprit) or 'another gate'}", culprit
        )
    # `depth` is about to mean another projection's input.
    inner = Axis("inner", down.depth.size)
    gate, up = (
        linear(tracer, half.replace(down.depth, inner.at), inner.at, inner.size)
        for half in (gated.gate, gated.up)
    )
    if gate is None or up is None or gate.x != up.x or gate.x.depends_on(inner, width):
        raise mismatch("the MLP's gate and up are not projections of one input by weights", down.x)
    return Mlp(gate.x, gate.depth, gate, up, down, gated.limit)


def _weighted(
    tracer: Tracer, e: Element, rows: list[Axis], width: Axis
) -> tuple[Experts, Element, Axis] | None:
    """With each slot's weight, if `e` is a weighted sum of experts' results."""
    if (total := summed(tracer, e, "slot")) is None:
        return quantized_experts(tracer, e, width)
    term, slot = total
    for result, weight in both_orders(tracer.pair(term, "mul")):
        if is_result(tracer, result) and not weight.depends_on(width):
            return experts(tracer, result, rows, slot, width), weight, slot
    return None


def _routed(tracer: Tracer, e: Element, rows: list[Axis], width: Axis) -> Mixture | None:
    if (weighted := _weighted(tracer, e, rows, width)) is None:
        return None
    found, weight, slot = weighted
    part = share(tracer, found, weight)
    expert, weight, first = part or (found.expert, weight, 0)
    route = routing(tracer, weight, expert, slot)
    if (route.router.x, route.router.depth) != (found.x, found.depth):
        raise mismatch("the router and the experts read different inputs", found.x)
    scored, held = route.router.outputs, nodes.shape(found.down.values)[0]
    if not (0 <= first <= scored - held if part else scored == held):
        raise mismatch("the router does not score every expert", weight)
    return Mixture(found.x, found.depth, route, found, None, first)


def gated_by_token(tracer: Tracer, e: Element, width: Axis) -> tuple[Linear, Element] | None:
    """(gate, x), if `e` is x times the sigmoid of a projection to one number."""
    for logit, x in under_sigmoid(tracer, e):
        if (gate := linear(tracer, logit, ZERO, 1)) and not logit.depends_on(width):
            return gate, x
    return None


def mixture(tracer: Tracer, e: Element, rows: list[Axis], width: Axis) -> Mixture | None:
    """`e`, over `rows` and `width`, as routed experts and perhaps a shared one.

    None if it is not a weighted sum of experts' results. If it is and no op matches, says why.
    """
    e = tracer.source(e)
    for branch, other in [(e, None), *both_orders(tracer.pair(e, "add"))]:
        if (routed := _routed(tracer, branch, rows, width)) is None:
            continue
        found = routed.experts
        gate, other = (other and gated_by_token(tracer, other, width)) or (None, other)
        if gate and not (gate.is_float and (gate.x, gate.depth) == (found.x, found.depth)):
            raise mismatch("the shared expert's gate is not a float weight on its input", e)
        shared = other and mlp(tracer, other, width)
        if other and not (shared and (shared.x, shared.depth) == (found.x, found.depth)):
            raise mismatch("what is added to the experts is not an MLP of their input", other)
        if shared and (
            shared.limit != found.limit or any(each.weight.bias for each in shared.projections)
        ):
            raise mismatch("the shared expert has a bias, or another limit than the rest", e)
        return replace(routed, shared=shared, shared_gate=gate)
    return None
