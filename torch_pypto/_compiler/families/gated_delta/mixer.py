"""Recognises Gated DeltaNet between its input projections and its output projection."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from ...._ops.families.gated_delta import LENGTH_EPS
from ...graph import nodes
from ...graph.elements import Element, Rows, Tracer
from ...graph.indices import Axis, quotient
from ...patterns import stages
from ...patterns.attention import behind_moves
from ...patterns.collectives import is_wait
from ...patterns.primitives import (
    Linear,
    Norm,
    both_orders,
    is_projection,
    mismatch,
    need,
    parameter,
    rms_norm,
    silu,
    weightless_norm,
)
from . import rule
from .convolution import convolved
from .rule import Axes
from .states import States, states


class Projected(NamedTuple):
    """What the input projections give. `b` and `a` are the logits of beta and of the decay."""

    q: Element
    k: Element
    v: Element
    z: Element
    b: Element
    a: Element


@dataclass(frozen=True)
class Mixer:
    """`body` is the nodes between the projections, in order. `out` is the last projection's."""

    axes: Axes
    body: list[Node]
    projected: Projected
    kernel: Node
    a_log: Rows
    dt_bias: Rows
    norm: Norm
    states: States
    o: Linear
    out: Node


def _body(tracer: Tracer, out: Node) -> list[Node]:
    found, pending = set[Node](), out.all_input_nodes[:1]
    while pending:
        if (node := pending.pop()) not in found and node.op == "call_function":
            found.add(node)
            pending += () if is_projection(node) or is_wait(node) else node.all_input_nodes
    return sorted(found, key=tracer.timeline.time.__getitem__)


def _axes(body: list[Node], conv: Node, out: Node) -> Axes | None:
    """A guess, by which elements can be followed. The first sum is along a query or a key."""
    x, sums = out.all_input_nodes[0], (node for node in body if nodes.name(node) == "sum")
    first = next((node for node in sums if conv < node), None)
    dims = first and nodes.arguments(first).get("dim")
    if not first or not dims or len(nodes.shape(conv)) != 3:
        return None
    (batch, width, _), (*rows, values) = nodes.shape(conv), nodes.shape(x)
    key_dim, value_dim = (
        nodes.shape(first.all_input_nodes[0])[dims[0]],
        nodes.shape(behind_moves(x))[-1],
    )
    if not all(isinstance(size, int) and size > 0 for size in (width, values, key_dim, value_dim)):
        return None
    key_heads, tokens = (width - values) // (2 * key_dim), quotient(math.prod(rows), batch)
    if key_heads < 1 or tokens is None or 2 * key_heads * key_dim + values != width:
        return None
    group = quotient(values, key_heads * value_dim)
    return (
        Axes(*map(Axis, Axes._fields, (batch, tokens, key_heads, group, key_dim, value_dim)))
        if group
        else None
    )


def _gated_norm(tracer: Tracer, e: Element, axis: Axis) -> tuple[Norm, Element]:
    for normed, gate in both_orders(tracer.pair(e := tracer.source(e), "mul")):
        if (z := silu(tracer, gate)) and (norm := rms_norm(tracer, normed, axis)):
            return norm, z
    raise mismatch("what the recurrence reads does not go through RMSNorm and a SiLU gate", e)


def _rule(tracer: Tracer, body: list[Node], out: Element, axes: Axes) -> rule.Rule:
    solves = (node for node in body if nodes.name(node) == "linalg_solve_triangular")
    sizes = next((nodes.shape(node)[-3:-1] for node in solves), ())
    if len(sizes) == 2 and all(isinstance(size, int) for size in sizes):
        return rule.in_chunks(tracer, out, axes, *sizes)
    return rule.in_one_step(tracer, out, axes)


def _unit(tracer: Tracer, e: Element, axis: Axis, length: float, what: str) -> Element:
    """x, if `e` is x scaled to that length along `axis`."""
    factor, e = tracer.scaled(e)
    x, eps = weightless_norm(tracer, e, axis, summed=True) or (e, None)
    is_unit = eps == LENGTH_EPS and math.isclose(factor, length)
    need(is_unit, f"the {what} are not scaled to a length of {length:.3g}, with eps 1e-6", e)
    return x


def _decay(tracer: Tracer, g: Element, axes: Axes) -> tuple[Element, Rows, Rows]:
    """(a, a_log, dt_bias), if `g` is -exp(a_log) * softplus(a + dt_bias)."""
    outer, g = tracer.scaled(g)
    for sides in both_orders(tracer.pair(g, "mul")):
        (first, rate), (second, step) = map(tracer.scaled, sides)
        if (outer * first * second, tracer.op(rate), tracer.op(step)) != (-1, "exp", "softplus"):
            continue
        _, beta, threshold = nodes.arguments(step.node).values()
        a_log = parameter(tracer, tracer.input(rate), axes.head, axes.heads)
        for a, added in both_orders(tracer.pair(tracer.input(step), "add")):
            dt_bias = parameter(tracer, added, axes.head, axes.heads)
            if a_log and dt_bias and beta == 1 and threshold >= 20:
                return a, a_log, dt_bias
    raise mismatch("the decay's logarithm is not -exp(weight) * softplus(x + bias)", g)


def mixer(tracer: Tracer, conv: Node, out: Node) -> Mixer:
    """`out` is the first projection of anything that comes from the convolution `conv`."""
    body, anchor = _body(tracer, out), Element(conv, ())
    axes = need(
        _axes(body, conv, out), "a convolution does not feed the heads of a recurrence", anchor
    )
    o = stages.output_projection(tracer, out, axes.rows)
    o = need(o, "the recurrence's output is not projected by a weight", anchor)
    heads = o.x.replace(o.depth, axes.head * axes.value_dim.size + axes.value_dim.at)
    norm, z = _gated_norm(tracer, heads, axes.value_dim)
    found = _rule(tracer, body, norm.x, axes)
    q, k, v, beta, g = (found.bound[name] for name in ("q", "k", "v", "beta", "g"))
    q = _unit(tracer, q, axes.key_dim, axes.key_dim.size**-0.5, "queries")
    k = _unit(tracer, k, axes.key_dim, 1, "keys")
    need(tracer.op(beta) == "sigmoid", "the delta rule's beta is not a sigmoid", beta)
    a, a_log, dt_bias = _decay(tracer, g, axes)
    parts = [
        convolved(tracer, e, conv, axes.batch, axes.token, channel)
        for e, channel in zip((q, k, v), axes.channels, strict=True)
    ]
    q, k, v = (tracer.source(part.x) for part in parts)
    time = tracer.timeline.time
    first = min(time[e.node] for e in (q, k, v))
    kept = states(tracer, tracer.timeline.nodes[first : time[out]], axes, parts, found)
    projected = Projected(q, k, v, z, tracer.input(beta), a)
    return Mixer(axes, body, projected, parts[0].kernel, a_log, dt_bias, norm, kept, o, out)
