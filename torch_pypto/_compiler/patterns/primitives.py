"""Recognisers for a projection, RMSNorm and SwiGLU. Each returns None for anything else."""

import math
from typing import Any, NamedTuple, TypeVar

from torch.fx import Node

from ..._ops.weights import FLOAT, Adapter, Weight, format_of
from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.elements import Element, Rows, Tracer
from ..graph.indices import Axis, Index, Size

T = TypeVar("T")


class Linear(NamedTuple):
    x: Element  # over `depth`
    depth: Axis
    weight: Weight[Rows]

    @property
    def outputs(self) -> int:
        return self.weight.values.size

    @property
    def is_float(self) -> bool:
        """Whether its weight is floats with no bias. It may have an adapter."""
        return self.weight.format is FLOAT and self.weight.bias is None

    @property
    def is_plain(self) -> bool:
        """Whether it is a product with a matrix of floats, and no more."""
        return self.is_float and self.weight.adapter is None


class Norm(NamedTuple):
    x: Element
    weight: Rows
    eps: float
    bias: Rows | None = None
    zero_centered: bool = False  # it multiplies by one more than `weight`


class Gated(NamedTuple):
    """silu(gate) * up, with gate first clamped to at most `limit`, and up to within it."""

    gate: Element
    up: Element
    limit: float | None


def mismatch(detail: str, at: Element) -> DeclinedError:
    return DeclinedError(Reason.PATTERN, detail, nodes.source_line(at.node))


def need(found: T | None, detail: str, at: Element) -> T:
    if not found:
        raise mismatch(detail, at)
    return found


def parameter(tracer: Tracer, e: Element, feature: Index, count: Size, *rest: Index) -> Rows | None:
    """The graph input of which `e` is element [start + feature, *rest]."""
    e = tracer.source(e)
    if e.node.op not in ("placeholder", "get_attr") or e.at[1:] != rest or not e.at:
        return None
    start = e.at[0].offset - feature.offset
    if e.at[0].terms != feature.terms or not isinstance(start, int) or not isinstance(count, int):
        return None
    return Rows(e.node, start, count) if 0 <= start <= nodes.shape(e.node)[0] - count else None


def is_projection(node: Node) -> bool:
    if nodes.name(node) in ("matmul", "mm"):
        return len(nodes.shape(node.all_input_nodes[-1])) == 2
    return nodes.name(node) in ("linear", "quantized_linear")


def _quantized(
    tracer: Tracer, e: Element, feature: Index, count: Size, depth: Axis
) -> Weight[Rows] | None:
    """The weight of the op whose result `e` is, if all of it is among the graph's inputs."""
    _, values, scale, _, _, name, order = nodes.arguments(e.node).values()

    def rows(node: Node) -> Rows | None:
        rest = [Axis(f"column{i}", size).at for i, size in enumerate(nodes.shape(node)[1:])]
        found = parameter(tracer, Element(node, (e.at[-1], *rest)), feature, count, *rest)
        return found if found and nodes.shape(found.node)[1:] == nodes.shape(node)[1:] else None

    codes, scales = rows(values), rows(scale)
    inputs = order and parameter(tracer, Element(order, (depth.at,)), depth.at, depth.size)
    if not codes or not scales or (order and not inputs):
        return None
    return Weight(format_of(nodes.value(values).dtype, name), codes, scales, None, inputs)


def _low_rank(
    tracer: Tracer, e: Element, feature: Index, count: Size
) -> tuple[Linear, Adapter[Rows]] | None:
    """`e` as a constant times a projection of a projection, of which the inner one is returned."""
    scale, e = tracer.scaled(e)
    if (up := _product(tracer, e, feature, count)) is None or not up.is_plain:
        return None
    rank = Axis("low_rank", up.depth.size)
    down = _product(tracer, up.x.replace(up.depth, rank.at), rank.at, rank.size)
    if down is None or not down.is_plain or down.x.depends_on(rank):
        return None
    return down, Adapter(down.weight.values, up.weight.values, scale)


def linear(tracer: Tracer, e: Element, feature: Index, count: Size) -> Linear | None:
    """`e` as output `feature`, of `count`, of a projection with any bias and LoRA adapter."""
    e = tracer.source(e)
    for y, added in both_orders(tracer.pair(e, "add")):
        bias = parameter(tracer, added, feature, count)
        if bias and (found := linear(tracer, y, feature, count)) and found.weight.bias is None:
            return found._replace(weight=found.weight._replace(bias=bias))
        low = _low_rank(tracer, added, feature, count)
        if low and (found := linear(tracer, y, feature, count)) and found.weight.adapter is None:
            down, adapter = low
            if (down.x, down.depth) == (found.x, found.depth):
                return found._replace(weight=found.weight._replace(adapter=adapter))
    return _product(tracer, e, feature, count)


def without_adapter(tracer: Tracer, e: Element) -> Element:
    """If `e` is the sum of a projection and its adapter, the first of those. Otherwise `e`."""
    if tracer.op(e) != "add" or not e.at:
        return e
    outputs = Axis("outputs", nodes.shape(e.node)[-1])
    whole = e.moved(e.node, -1, outputs.at)
    for y, added in both_orders(tracer.pair(whole, "add")):
        is_adapter = _low_rank(tracer, added, outputs.at, outputs.size) is not None
        if is_adapter and linear(tracer, whole, outputs.at, outputs.size):
            return y.replace(outputs, e.at[-1])
    return e


def _product(tracer: Tracer, e: Element, feature: Index, count: Size) -> Linear | None:
    """`e` as the result of one node."""
    if not tracer.op(e) or not is_projection(e.node):
        return None
    x, matrix, *added_to = nodes.arguments(e.node).values()
    depth = Axis("depth", nodes.shape(x)[-1])
    if tracer.op(e) == "quantized_linear":
        weight, added_to = _quantized(tracer, e, feature, count, depth), added_to[1:2]
    elif len(nodes.shape(matrix)) == 2:
        at = (e.at[-1], depth.at) if tracer.op(e) == "linear" else (depth.at, e.at[-1])
        values = parameter(tracer, Element(matrix, at), feature, count, depth.at)
        is_whole = values and nodes.shape(values.node)[1] == depth.size
        weight = Weight(FLOAT, values) if values and is_whole else None
    else:
        return None
    if weight is None:
        return None
    bias = None
    if any(added_to) and not (bias := parameter(tracer, e.operand(added_to[0]), feature, count)):
        return None
    return Linear(tracer.source(e.moved(x, -1, depth.at)), depth, weight._replace(bias=bias))


def both_orders(pair: tuple[Element, Element] | None) -> list[tuple[Element, Element]]:
    return [] if pair is None else [pair, (pair[1], pair[0])]


def _power(tracer: Tracer, e: Element) -> tuple[Element, float]:
    """`e` as a base and an exponent."""
    factor, inner = tracer.scaled(e)
    if factor != 1:
        return tracer.source(e), 1
    op, args = tracer.op(inner), list(inner.node.args)
    exponent = {"rsqrt": -0.5, "sqrt": 0.5, "reciprocal": -1, "square": 2}.get(op)
    if op == "pow" and isinstance(args[1], int | float):
        exponent = args[1]
    elif (pair := tracer.pair(inner, "mul")) and pair[0] == pair[1]:
        exponent = 2
    if exponent is None:
        return inner, 1
    if exponent == 2:  # sqrt(x ** 2) is not x
        return tracer.input(inner), 2
    base, further = _power(tracer, tracer.input(inner))
    return (tracer.input(inner), exponent) if further == 2 else (base, exponent * further)


def _mean_square(
    tracer: Tracer, e: Element, axis: Axis, summed: bool = False
) -> tuple[Element, float] | None:
    """(x, eps), if `e` is eps plus the mean, or the sum, of x ** 2 along all of `axis`."""
    if tracer.op(e) != "add" or e.node.kwargs or not isinstance(eps := e.node.args[1], int | float):
        return None
    factor, total = tracer.scaled(tracer.input(e))
    if tracer.op(total) not in ("mean", "sum") or eps < 0:
        return None
    named = nodes.arguments(total.node)
    squares, dims = named["self"], list(named.get("dim") or ())
    if (
        len(dims) != 1
        or nodes.shape(squares)[dims[0]] != axis.size
        or not isinstance(axis.size, int)
    ):
        return None
    on_each = factor / axis.size if tracer.op(total) == "mean" else factor
    if not math.isclose(on_each, 1 if summed else 1 / axis.size):
        return None
    dim = dims[0] % len(nodes.shape(squares))
    at = (*total.at[:dim], axis.at, *total.at[dim + named["keepdim"] :])
    x, exponent = _power(tracer, Element(squares, at))
    return (x, float(eps)) if exponent == 2 else None


def _factors(tracer: Tracer, e: Element, sign: int = 1) -> list[tuple[Element, int]]:
    """A product's or quotient's two sides, each with its exponent."""
    pair = tracer.pair(e, "mul", "div")
    return (
        []
        if pair is None
        else [(pair[0], sign), (pair[1], sign if tracer.op(e) == "mul" else -sign)]
    )


def _weighted(
    tracer: Tracer, x: Element, eps: float, gain: Element, axis: Axis, feature: Index
) -> Norm | None:
    """The norm of `x`, if its `gain` is a weight, or one more than a weight."""
    gain = tracer.source(gain)
    zero_centered = tracer.op(gain) == "add" and not gain.node.kwargs and gain.node.args[1:] == (1,)
    weight = parameter(tracer, tracer.input(gain) if zero_centered else gain, feature, axis.size)
    return weight and Norm(x, weight, eps, None, zero_centered)


def _normalised(
    tracer: Tracer, factors: list[tuple[Element, int]], axis: Axis, feature: Index
) -> Norm | None:
    """Three factors as x, its inverse RMS and a weight, in any order."""
    for i, (root, sign) in enumerate(factors):
        base, exponent = _power(tracer, root)
        others = [factor for j, (factor, s) in enumerate(factors) if j != i and s == 1]
        if exponent * sign != -0.5 or len(others) != 2:
            continue
        if found := _mean_square(tracer, base, axis):
            for x, gain in both_orders((others[0], others[1])):
                norm = _weighted(tracer, *found, gain, axis, feature)
                if norm and x == tracer.source(norm.x.replace(axis, feature)):
                    return norm
    return None


def _builtin_norm(
    tracer: Tracer, e: Element, gain: Element | None, axis: Axis, feature: Index
) -> Norm | None:
    if tracer.op(e) != "rms_norm":
        return None
    x, over, own_gain, eps = nodes.arguments(e.node).values()
    if len(over) != 1 or nodes.shape(x)[-1] != axis.size or e.at[-1] != feature:
        return None
    if (gain is None) == (own_gain is None):
        return None
    eps = 2.0**-23 if eps is None else eps  # fp32's, in which it computes
    source = tracer.source(e.moved(x, -1, axis.at))
    return _weighted(tracer, source, eps, gain or e.operand(own_gain), axis, feature)


def any_rms_norm(
    tracer: Tracer, e: Element, axis: Axis, feature: Index | None = None
) -> Norm | None:
    """`e` as output `feature` of an RMSNorm along `axis`. The result's `x` covers `axis`."""
    e, feature = tracer.source(e), feature or axis.at
    if found := _builtin_norm(tracer, e, None, axis, feature):
        return found
    for normed, gain in both_orders(tracer.pair(e, "mul")):
        if found := _builtin_norm(tracer, normed, gain, axis, feature):
            return found
    outer = _factors(tracer, e)
    for split, kept in zip(outer, reversed(outer), strict=True):
        if found := _normalised(tracer, [*_factors(tracer, *split), kept], axis, feature):
            return found
    return None


def rms_norm(tracer: Tracer, e: Element, axis: Axis) -> Norm | None:
    """Like `any_rms_norm`, for the norms that no op takes zero-centred."""
    found = any_rms_norm(tracer, e, axis)
    return None if found is None or found.zero_centered else found


def weightless_norm(
    tracer: Tracer, e: Element, axis: Axis, summed: bool = False
) -> tuple[Element, float] | None:
    """(x, eps), if `e` is x over its RMS along `axis` or, if `summed`, over its length."""
    factors = _factors(tracer, tracer.source(e))
    for (x, x_sign), (root, sign) in zip(factors, reversed(factors), strict=True):
        base, exponent = _power(tracer, root)
        divides = (x_sign, exponent * sign) == (1, -0.5)
        found = _mean_square(tracer, base, axis, summed) if divides else None
        if found and found[0] == x and not base.depends_on(axis):
            return found
    return None


def biased_rms_norm(tracer: Tracer, e: Element, axis: Axis) -> Norm | None:
    """Like `any_rms_norm`, where a bias may follow."""
    for normed, added in both_orders(tracer.pair(tracer.source(e), "add")):
        bias = parameter(tracer, added, axis.at, axis.size)
        if bias and (found := any_rms_norm(tracer, normed, axis)):
            return found._replace(bias=bias)
    return any_rms_norm(tracer, e, axis)


def silu(tracer: Tracer, e: Element) -> Element | None:
    """x, if `e` is silu(x)."""
    if tracer.op(e := tracer.source(e)) == "silu":
        return tracer.input(e)
    return next((x for logit, x in under_sigmoid(tracer, e) if logit == x), None)


def under_sigmoid(tracer: Tracer, e: Element) -> list[tuple[Element, Element]]:
    """Each (logit, x) for which `e` is sigmoid(logit) * x."""
    sides = both_orders(tracer.pair(tracer.source(e), "mul"))
    return [(tracer.input(gate), x) for gate, x in sides if tracer.op(gate) == "sigmoid"]


def _swiglu(tracer: Tracer, e: Element) -> tuple[Element, Element] | None:
    """(gate, up), if `e` is silu(gate) * up."""
    for activated, up in both_orders(tracer.pair(tracer.source(e), "mul")):
        if gate := silu(tracer, activated):
            return gate, up
    return None


def _bounds(tracer: Tracer, e: Element) -> tuple[Any, Any] | None:
    if tracer.op(e) not in ("clamp", "clamp_max"):
        return None
    named = nodes.arguments(e.node)
    return named.get("min"), named["max"]


def clamped_swiglu(tracer: Tracer, e: Element) -> Gated | None:
    if (found := _swiglu(tracer, e)) is None:
        return None
    gate, up = found
    lowest, limit = _bounds(tracer, gate) or (None, None)
    if lowest is None and isinstance(limit, int | float) and _bounds(tracer, up) == (-limit, limit):
        return Gated(tracer.input(gate), tracer.input(up), float(limit))
    return Gated(gate, up, None)
