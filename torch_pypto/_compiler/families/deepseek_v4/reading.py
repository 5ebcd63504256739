"""Small readings that this package shares. Those that cannot return None decline with a reason."""

from typing import NamedTuple

import torch
from torch.fx import Node

from ...._ops.weights import FLOAT, Weight
from ...graph import nodes
from ...graph.elements import Element, Rows, Tracer
from ...graph.indices import ZERO, Axis, Index, Size
from ...patterns.primitives import Norm, linear, mismatch, need, rms_norm, weightless_norm
from ...patterns.rope import Rope, rotations


class Projection(NamedTuple):
    weight: Weight[Rows]
    x: Element  # over `depth`
    depth: Axis


def every_element(node: Node) -> tuple[Element, list[Axis], Axis]:
    """With the axes of its leading dimensions, and of its last."""
    *leading, last = nodes.shape(node)
    rows, width = [Axis(f"row{dim}", size) for dim, size in enumerate(leading)], Axis("width", last)
    return Element(node, tuple(axis.at for axis in (*rows, width))), rows, width


def is_whole(e: Element, axes: list[Axis]) -> bool:
    """Whether the axes run over all of the node, in order."""
    own = [(at, size) for at, size in zip(e.at, nodes.shape(e.node), strict=True) if size != 1]
    return own == [(axis.at, axis.size) for axis in axes if axis.size != 1]


def plus(tracer: Tracer, e: Element) -> tuple[Element, float]:
    """`e` as an element plus a constant."""
    e = tracer.source(e)
    if tracer.op(e) == "add" and not e.node.kwargs and isinstance(c := e.node.args[1], int | float):
        return tracer.input(e), float(c)
    return e, 0.0


def softmax(tracer: Tracer, e: Element, at: Index, axis: Axis) -> Element | None:
    """The logits over `axis`, if `e` is output `at` of a softmax along it."""
    e = tracer.source(e)
    if tracer.op(e) not in ("softmax", "_softmax"):
        return None
    if nodes.value(e.node).dtype not in (tracer.dtype, torch.float32):
        return None
    logits, dim, _ = nodes.arguments(e.node).values()
    if e.at[dim] != at or nodes.shape(logits)[dim] != axis.size:
        return None
    if e.moved(logits, dim).depends_on(*(each for each, _ in at.terms)):
        return None
    return tracer.source(e.moved(logits, dim, axis.at))


def projection(
    tracer: Tracer, e: Element, feature: Index, count: Size, depth: str, what: str
) -> Projection:
    """`e` as output `feature` of `count`. The input's axis is called `depth`."""
    found, at = linear(tracer, e, feature, count), tracer.source(e)
    if found is None or found.weight.bias:
        raise mismatch(f"{what} are not a projection by a weight alone", at)
    need(not found.weight.order, f"{what} come from a weight whose columns are reordered", at)
    axis = Axis(depth, found.depth.size)
    return Projection(found.weight, found.x.replace(found.depth, axis.at), axis)


def float_projection(
    tracer: Tracer, e: Element, feature: Index, count: Size, depth: str, what: str
) -> Projection:
    found = projection(tracer, e, feature, count, depth, what)
    need(found.weight.format is FLOAT, f"{what} come from a quantised weight", tracer.source(e))
    return found


def normed(tracer: Tracer, e: Element, axis: Axis, what: str) -> Norm:
    return need(rms_norm(tracer, e, axis), f"{what} do not come from RMSNorm", tracer.source(e))


def normed_without_weight(
    tracer: Tracer, e: Element, axis: Axis, what: str
) -> tuple[Element, float]:
    detail = f"{what} do not come from RMSNorm without a weight"
    return need(weightless_norm(tracer, e, axis), detail, tracer.source(e))


def turned_tail(
    tracer: Tracer, e: Element, d: Axis, what: str, inverse: bool = False
) -> tuple[Element, Rope]:
    """The input, over `d`, of RoPE on neighbours among the last elements along `d`."""
    e = tracer.source(e)
    last = nodes.arguments(e.node)["tensors"][-1] if tracer.op(e) == "cat" else e.node
    tail = Axis("tail", nodes.shape(last)[-1])
    plain = Axis("plain", d.size - tail.size)
    for rope, a, b in rotations(tracer, e.replace(d, tail.at + plain.size), tail, inverse):
        x = a.moved(a.node, -1, a.at[-1].replace(rope.pair, ZERO) + d.at + -plain.size)
        parts = [(at + plain.size, part) for at, part in zip(rope.places(), (a, b), strict=True)]
        parts += [(plain.at, tracer.source(e.replace(d, plain.at)))] if plain.size else []
        if rope.interleaved and all(tracer.source(x.replace(d, at)) == part for at, part in parts):
            return x, rope
    raise mismatch(f"{what} do not come from RoPE on neighbours at the end of a head", e)
