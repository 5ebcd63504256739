"""Recognises Gated DeltaNet's input projections, apart or packed, and what they read."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from torch.fx import Node

from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...graph.indices import Axis, Index
from ...patterns.primitives import Linear, Norm, any_rms_norm, both_orders, linear, mismatch, need
from .mixer import Mixer

T = TypeVar("T")


class Inputs(NamedTuple):
    """Two `projections` are packed, and four are not. `mask` has a factor for each token."""

    projections: Sequence[Linear]
    norm: Norm
    mask: Element | None


class _Output(NamedTuple):
    """A projection's width, and the feature of it that each element is."""

    width: int
    features: list[tuple[Element, Index]]


def _layouts(found: Mixer) -> Iterator[list[_Output]]:
    axes, (q, k, v, z, b, a) = found.axes, found.projected
    group, key_dim, value_dim = (axis.size for axis in (axes.group, axes.key_dim, axes.value_dim))
    width, values = nodes.shape(found.kernel)[0], axes.heads * value_dim
    yield [
        _Output(width, [*zip((q, k, v), axes.channels, strict=True)]),
        _Output(values, [(z, axes.head * value_dim + axes.value_dim.at)]),
        _Output(axes.heads, [(b, axes.head)]),
        _Output(axes.heads, [(a, axes.head)]),
    ]
    start = axes.key_head.at * (2 * key_dim + 2 * group * value_dim)
    query = start + axes.key_dim.at
    value = start + 2 * key_dim + axes.group.at * value_dim + axes.value_dim.at
    wide = [(q, query), (k, query + key_dim), (v, value), (z, value + group * value_dim)]
    beta = axes.key_head.at * 2 * group + axes.group.at
    yield [_Output(width + values, wide), _Output(2 * axes.heads, [(b, beta), (a, beta + group)])]


def _read(found: Mixer, read: Callable[[Element, Index, int], T | None]) -> list[T]:
    """What `read` makes of each output, in the first layout in which it agrees with itself."""
    for layout in _layouts(found):
        readings = [{read(e, at, width) for e, at in features} for width, features in layout]
        if all(len(each) == 1 and None not in each for each in readings):
            return [reading for each in readings for reading in each if reading is not None]
    detail = "the recurrence's inputs are not whole projections, apart or packed by key heads"
    raise mismatch(detail, found.projected.q)


def _of_one_norm(tracer: Tracer, projections: Sequence[Linear], rows: list[Axis]) -> Inputs:
    x, depth, _ = projections[0]
    others = {axis for at in x.at for axis, _ in at.terms} - {*rows, depth}
    is_shared = all((each.x, each.depth) == (x, depth) for each in projections)
    need(is_shared and not others, "the recurrence's projections read different inputs", x)
    for normed, mask in [(x, None), *both_orders(tracer.pair(x, "mul"))]:
        if (norm := any_rms_norm(tracer, normed, depth)) and not (mask and mask.depends_on(depth)):
            return Inputs(projections, norm, mask)
    raise mismatch("the recurrence's input is not a plain RMSNorm", x)


def inputs(tracer: Tracer, found: Mixer) -> Inputs:
    projections = _read(found, lambda e, at, width: linear(tracer, e, at, width))
    return _of_one_norm(tracer, projections, found.axes.rows)


def gathered(tracer: Tracer, found: Mixer) -> list[Node]:
    """The [batch, tokens, width] results of the projections, however they were computed."""
    batch, token = found.axes.rows

    def holder(e: Element, at: Index, width: int) -> Node | None:
        fitting = (
            node
            for node in filter(nodes.is_tensor, found.body)
            if nodes.shape(node) == (batch.size, token.size, width)
            and tracer.source(Element(node, (batch.at, token.at, at))) == e
        )
        return next(fitting, None)

    return _read(found, holder)


def side_by_side(tracer: Tracer, e: Element, rows: list[Axis], width: Axis) -> Inputs | None:
    """`e`, of a `cat`, as this rank's part of each projection."""
    projections, start = [], 0
    for part in nodes.arguments(e.node)["tensors"]:
        own = Axis("own", nodes.shape(part)[-1])
        projections.append(linear(tracer, e.replace(width, own.at + start), own.at, own.size))
        start += own.size
    if start != width.size or len(projections) not in (2, 4) or not all(projections):
        return None
    return _of_one_norm(tracer, [*filter(None, projections)], rows)
