"""Recognises hyper-connections: how a block reads several residual streams and writes to them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from ...graph import nodes
from ...graph.elements import Element, Rows, Tracer
from ...graph.indices import Axis, Index
from ...patterns.choices import product, summed
from ...patterns.primitives import Norm, both_orders, mismatch, need, parameter
from .reading import (
    Projection,
    every_element,
    float_projection,
    normed,
    normed_without_weight,
    plus,
    softmax,
)


class Mix(NamedTuple):
    """Logits are projection * scale[part] + base."""

    projection: Projection
    scale: Rows
    base: Rows


@dataclass(frozen=True)
class Read:
    """RMSNorm of a gated sum of the streams."""

    streams: Element  # over the rows, `stream` and `width`
    stream: Axis
    width: Axis
    mix: Mix
    mix_eps: float
    norm: Norm


@dataclass(frozen=True)
class Write:
    """out[to] = gate[to] * branch + the sum over streams of carry[stream, to] * streams"""

    out: Node
    rows: list[Axis]
    to: Axis
    width: Axis
    gate: Element
    branch: Element
    carry: Element
    streams: Element


class Connection(NamedTuple):
    out: Node
    rows: list[Axis]
    read: Read
    sinkhorn_steps: int


def _mix(tracer: Tracer, e: Element, feature: Index, part: int, count: int, parts: int) -> Mix:
    mixes, e = count if parts == 1 else (2 + count) * count, tracer.source(e)
    for scaled, added in both_orders(tracer.pair(e, "add")):
        base = parameter(tracer, added, feature, mixes)
        for raw, factor in both_orders(tracer.pair(scaled, "mul")):
            if base and (scale := parameter(tracer, factor, Index(part), parts)):
                what = "a connection's logits"
                found = float_projection(tracer, raw, feature, mixes, "flat", what)
                return Mix(found, scale, base)
    raise mismatch("a connection's logits are not a scaled projection plus a base", e)


def read(tracer: Tracer, x: Element, width: Axis, parts: int) -> Read:
    """`parts` is 3 if the same projection also tells how a block's result is written, else 1."""
    norm = normed(tracer, x, width, "a block's inputs")
    detail = "a block's input is not a sum of streams under sigmoid gates"
    total = need(product(tracer, norm.x, "stream"), detail, norm.x)
    sides = ((*plus(tracer, gate), streams) for gate, streams in total.orders())
    gated = next((side for side in sides if tracer.op(side[0]) == "sigmoid"), None)
    gate, mix_eps, streams = need(gated, detail, norm.x)
    stream, streams = total.axis, tracer.source(streams)
    need(isinstance(stream.size, int), "the number of streams is symbolic", streams)

    mix = _mix(tracer, tracer.input(gate), stream.at, 0, stream.size, parts)
    _, inputs, depth = mix.projection
    flat, eps = normed_without_weight(tracer, inputs, depth, "a connection's inputs")
    # With axes of their own, a gate that varied along `stream` or `width` would show.
    each, element = Axis("each", stream.size), Axis("element", width.size)
    if depth.size != stream.size * width.size or tracer.source(
        flat.replace(depth, each.at * width.size + element.at)
    ) != streams.replace(stream, each.at).replace(width, element.at):
        raise mismatch("a connection's gates do not come from the streams that it reads", flat)
    need(eps == norm.eps, "a connection and its block's norm differ in eps", flat)
    return Read(streams, stream, width, mix, mix_eps, norm)


def write(tracer: Tracer, node: Node) -> Write | None:
    """None unless the sum `node`, of [..., streams, width], adds a product to mixed streams."""
    if len(nodes.shape(node)) < 3:
        return None
    out, (*rows, to), width = every_element(node)
    for written, carried in both_orders(tracer.pair(out, "add")):
        mixed = product(tracer, carried, "stream")
        if mixed is None or mixed.axis.size != to.size:
            continue
        for gate, branch in both_orders(tracer.pair(written, "mul")):
            for carry, streams in mixed.orders():
                varies = gate.depends_on(width) or carry.depends_on(width)
                if not (varies or branch.depends_on(to) or streams.depends_on(to)):
                    return Write(node, rows, to, width, gate, branch, carry, streams)
    return None


def _balanced(tracer: Tracer, e: Element, along: Axis, eps: float) -> Element | None:
    """x, if `e` is x over `eps` plus its sum along the axis."""
    if (pair := tracer.pair(e, "div")) is None:
        return None
    x, (total, added) = pair[0], plus(tracer, pair[1])
    return x if added == eps and summed(tracer, total, along.name) == (x, along) else None


def around(tracer: Tracer, x: Element, last: Write) -> Connection:
    """The connection around a block whose input is `x`."""
    first = read(tracer, x, last.width, parts=3)
    stream, to, count = first.stream, last.to, last.to.size
    if stream.size != count or first.streams != tracer.source(last.streams):
        raise mismatch("a block writes to other streams than it reads", last.streams)
    factor, gate = tracer.scaled(last.gate)
    need(
        factor == 2 and tracer.op(gate) == "sigmoid",
        "a block's result is not written under twice a sigmoid",
        gate,
    )
    carry, passes = tracer.source(last.carry), 0
    while earlier := _balanced(tracer, carry, (stream, to)[passes % 2], first.mix_eps):
        carry, passes = earlier, passes + 1
    weights, added = plus(tracer, carry)
    logits = softmax(tracer, weights, to.at, to)
    if logits is None or added != first.mix_eps or passes % 2 == 0:
        raise mismatch("the streams are not mixed by a softmax and Sinkhorn's steps", carry)
    mixes = (
        _mix(tracer, tracer.input(gate), to.at + count, 1, count, 3),
        _mix(tracer, logits, stream.at * count + to.at + 2 * count, 2, count, 3),
    )
    need(mixes == (first.mix, first.mix), "a connection's gates have several sources", logits)
    return Connection(last.out, last.rows, first, (passes + 1) // 2)
