"""Recognisers for sums along an axis, top-k, and sets of what top-k chose."""

from typing import NamedTuple

from torch.fx import Node

from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import Axis, Size
from .primitives import both_orders


class Along(NamedTuple):
    """An element for each value of `axis`."""

    element: Element
    axis: Axis


class Top(NamedTuple):
    """The largest `scores` along `axis`, by the topk `node`."""

    node: Node
    scores: Element
    axis: Axis


class Product(NamedTuple):
    """The sum of left * right along `axis`."""

    left: Element
    right: Element
    axis: Axis

    def orders(self) -> list[tuple[Element, Element]]:
        return both_orders((self.left, self.right))


def covers(e: Element, dim: int, axis: Axis) -> bool:
    """Whether `axis`, and nothing else, runs over the whole of `dim` and over no other."""
    return (
        e.at[dim] == axis.at
        and nodes.shape(e.node)[dim] == axis.size
        and not e.moved(e.node, dim).depends_on(axis)
    )


def summed(tracer: Tracer, e: Element, name: str) -> Along | None:
    """The terms, over a new axis, if `e` is a sum along one dimension."""
    e = tracer.source(e)
    if tracer.op(e) != "sum" or len((named := nodes.arguments(e.node)).get("dim") or ()) != 1:
        return None
    terms = named["self"]
    if named["dtype"] not in (None, nodes.value(terms).dtype):
        return None
    dim = named["dim"][0] % len(nodes.shape(terms))
    axis = Axis(name, nodes.shape(terms)[dim])
    at = (*e.at[:dim], axis.at, *e.at[dim + named["keepdim"] :])
    return Along(tracer.source(Element(terms, at)), axis)


def product(tracer: Tracer, e: Element, name: str) -> Product | None:
    """A matrix product or a sum of products. The summed axis is called `name`."""
    e = tracer.source(e)
    if tracer.op(e) not in ("matmul", "bmm"):
        total = summed(tracer, e, name)
        pair = total and tracer.pair(total.element, "mul")
        return Product(*pair, total.axis) if total and pair else None
    left, right = nodes.arguments(e.node).values()
    if min(len(nodes.shape(left)), len(nodes.shape(right))) < 2:
        return None
    axis = Axis(name, nodes.shape(left)[-1])
    row, column = (e.moved(e.node, dim, axis.at) for dim in (-1, -2))
    return Product(row.operand(left), column.operand(right), axis)


def is_top(tracer: Tracer, e: Element) -> bool:
    return tracer.op(e) == "getitem" and nodes.name(e.node.all_input_nodes[0]) == "topk"


def _top(tracer: Tracer, e: Element, which: int, place: Axis, name: str) -> Top | None:
    e = tracer.source(e)
    if not is_top(tracer, e) or e.node.args[1] != which:
        return None
    node = e.node.all_input_nodes[0]
    scores, _, dim, largest, _ = nodes.arguments(node).values()
    if not largest or not covers(e, dim, place):
        return None
    axis = Axis(name, nodes.shape(scores)[dim])
    return Top(node, tracer.source(e.moved(scores, dim, axis.at)), axis)


def top_values(tracer: Tracer, e: Element, place: Axis, name: str) -> Top | None:
    """`e`, along `place`, as the values of a top-k. Its candidates get an axis called `name`."""
    return _top(tracer, e, 0, place, name)


def top_indices(tracer: Tracer, e: Element, place: Axis, name: str) -> Top | None:
    """Like `top_values`, for where they are."""
    return _top(tracer, e, 1, place, name)


def with_number(tracer: Tracer, e: Element, op: str) -> tuple[Element, Size] | None:
    """(x, n), if `e` is op(x, n) for a number or a size."""
    e = tracer.source(e)
    if tracer.op(e) != op or e.node.kwargs or len(args := e.node.args) != 2:
        return None
    if not nodes.is_tensor(args[0]) or nodes.is_tensor(args[1]):
        return None
    return tracer.input(e), nodes.integer(args[1])


def is_filled(tracer: Tracer, e: Element, value: float) -> bool:
    """Whether `e` is of a tensor that was made with `value` throughout."""
    op = tracer.op(e := tracer.source(e))
    if op in ("full", "full_like", "new_full"):
        return nodes.arguments(e.node)["fill_value"] == value
    return value == 0 and op in ("zeros", "zeros_like", "new_zeros")


def filled_where(tracer: Tracer, e: Element, value: float) -> tuple[Element, Element] | None:
    """(x, condition), if `e` is `value` where the condition holds and x elsewhere."""
    e = tracer.source(e)
    if tracer.op(e) != "masked_fill" or e.node.args[2] != value:
        return None
    return tracer.input(e, 0), tracer.input(e, 1)


def members(tracer: Tracer, e: Element, axis: Axis, name: str) -> Along | None:
    """The indices, over a new axis, if `e` is nonzero just where `axis` is one of them."""
    e = tracer.source(e)
    if tracer.op(e) in ("to", "_to_copy"):  # to bool, or `source` would have gone on
        e = tracer.input(e)
    if tracer.op(e) != "scatter" or (named := nodes.arguments(e.node)).get("value") != 1:
        return None
    dim, index = named["dim"] % len(e.at), named["index"]
    whole, given = nodes.shape(e.node), nodes.shape(index)
    if (
        "reduce" in named
        or not is_filled(tracer, tracer.input(e), 0)
        or e.at[dim] != axis.at
        or e.moved(e.node, dim).depends_on(axis)
        or whole[:dim] + whole[dim + 1 :] != given[:dim] + given[dim + 1 :]
    ):
        return None
    place = Axis(name, given[dim])
    return Along(tracer.source(e.moved(index, dim, place.at)), place)
