"""Recognises each token's pass through its experts, by a batched or a grouped product.

A pair of a token and one of its experts is a row. A grouped product has its rows sorted by expert;
there, the index of a pair stands for the row to which the sort moved it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from ..._ops.weights import FLOAT, FORMATS, Weight
from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import ZERO, Axis, Index, flatten
from .choices import covers, filled_where, with_number
from .primitives import clamped_swiglu, mismatch

PRODUCTS = ("bmm", "_grouped_mm")


@dataclass(frozen=True)
class Experts:
    """`x` is a token's input, over `depth`. `expert` is the number of the one that it goes to."""

    x: Element
    depth: Axis
    expert: Element
    gate_up: Weight[Node]
    down: Weight[Node]
    limit: float | None


class _Product(NamedTuple):
    x: Element
    depth: Axis
    stack: Weight[Node]
    expert: Element


def _rows_at(tracer: Tracer, e: Element) -> tuple[Node, Element] | None:
    """(x, i), if `e` is of x[i] for a vector i."""
    if tracer.op(e) == "index" and len(indices := nodes.arguments(e.node)["indices"]) == 1:
        (index,) = indices
    elif tracer.op(e) == "index_select" and e.node.args[1] == 0:
        index = e.node.args[2]
    else:
        return None
    if len(nodes.shape(index)) != 1 or not nodes.value(index).is_signed():
        return None
    return e.node.all_input_nodes[0], tracer.source(Element(index, e.at[:1]))


def _stack(
    tracer: Tracer, e: Element, expert: Axis, feature: Index, depth: Axis
) -> Weight[Node] | None:
    """The graph input of which `e` is element [expert, feature, depth]."""
    e = tracer.source(e)
    if e.node.op not in ("placeholder", "get_attr") or e.at != (expert.at, feature, depth.at):
        return None
    return Weight(FLOAT, e.node) if covers(e, 0, expert) and covers(e, 2, depth) else None


class _Pairs:
    """The rows, in the tokens' order or, once `unsorted` has found a `sort`, in the experts'."""

    def __init__(self, tracer: Tracer, rows: list[Axis], slot: Axis) -> None:
        self.tracer, self.slot = tracer, slot
        self.token = flatten(tuple(a.at for a in rows), tuple(a.size for a in rows))
        self.at = self.token * slot.size + slot.at
        self.count = math.prod(axis.size for axis in (*rows, slot))
        self.sort: Node | None = None
        self.skipped_from: set[int] = set()

    def _is_row(self, e: Element) -> bool:
        return bool(e.at) and e.at[0] == self.at and nodes.shape(e.node)[0] - self.count == 0

    def _sort_of(self, e: Element, which: int) -> Node | None:
        """The ascending sort of a vector of pairs, of which `e` is result `which`."""
        if self.tracer.op(e) != "getitem" or e.node.args[1] != which or len(e.at) != 1:
            return None
        sort = e.node.all_input_nodes[0]
        ascends = nodes.name(sort) == "sort" and not nodes.arguments(sort)["descending"]
        return sort if ascends and self._is_row(e) else None

    def _expert(self) -> Element:
        assert self.sort is not None
        return self.tracer.source(Element(self.sort.all_input_nodes[0], (self.at,)))

    def _unmasked(self, e: Element) -> Element:
        """`e` without the zeroing of the sorted rows whose experts are from some number on."""
        masked = self.sort and filled_where(self.tracer, e, 0)
        beyond = masked and with_number(self.tracer, masked[1], "ge")
        if not masked or not beyond or self._sort_of(beyond[0], 0) is not self.sort:
            return self.tracer.source(e)
        self.skipped_from.add(beyond[1])
        return masked[0]

    def unsorted(self, e: Element) -> Element:
        """`e`, or its sorted row if it was put back from there."""
        if self.tracer.op(e) == "index_copy" and self._is_row(e):
            _, dim, order, rows = nodes.arguments(e.node).values()
            if dim == 0 and len(nodes.shape(order)) == 1:
                self.sort = self._sort_of(self.tracer.source(Element(order, e.at[:1])), 1)
                return self.tracer.source(Element(rows, e.at)) if self.sort else e
        return e

    def of_token(self, x: Element) -> Element | None:
        """A row's input as its token's."""
        if self.sort is None:
            return x
        if not self._is_row(x := self._unmasked(x)) or (found := _rows_at(self.tracer, x)) is None:
            return None
        tokens, index = found
        if self.tracer.op(index) != "floor_divide" or index.node.args[1] != self.slot.size:
            return None
        if self._sort_of(self.tracer.input(index), 1) is not self.sort:
            return None
        return self.tracer.source(x.moved(tokens, 0, self.token))

    def _ends_groups(self, offsets: Node, expert: Axis) -> bool:
        """Whether `offsets` says where each expert's sorted rows end."""
        tracer = self.tracer
        ends = tracer.source(Element(offsets, (expert.at,)))
        if tracer.op(ends) != "cumsum" or ends.at != (expert.at,):
            return False
        counts = tracer.input(ends)
        if tracer.op(counts) != "histc" or counts.at != ends.at:
            return False
        counted, *bins = nodes.arguments(counts.node).values()
        if bins != [expert.size, 0, expert.size - 1] or len(nodes.shape(counted)) != 1:
            return False
        ids = Element(counted, (self.at,))
        if not self._is_row(ids):
            return False
        if tracer.op(ids) in ("to", "_to_copy") and nodes.value(counted).itemsize >= 4:
            ids = tracer.input(ids)
        return self._sort_of(ids, 0) is self.sort or ids == self._expert()

    def _grouped(self, e: Element, feature: Index, name: str) -> _Product | None:
        x, weights, offsets, *extras = nodes.arguments(e.node).values()
        if any(extras) or offsets is None or (len(nodes.shape(x)), len(e.at)) != (2, 2):
            return None
        if len(shape := nodes.shape(weights)) != 3:
            return None
        expert, depth = Axis("expert", shape[0]), Axis(name, shape[1])
        weight = Element(weights, (expert.at, depth.at, e.at[1]))
        stack = _stack(self.tracer, weight, expert, feature, depth)
        if stack is None or not self._ends_groups(offsets, expert):
            return None
        return _Product(self.tracer.source(e.moved(x, 1, depth.at)), depth, stack, self._expert())

    def _batched(self, e: Element, feature: Index, name: str) -> _Product | None:
        left, right = nodes.arguments(e.node).values()
        depth = Axis(name, nodes.shape(left)[2])
        sides = [
            self.tracer.source(side)
            for side in (e.moved(left, 2, depth.at), e.moved(right, 1, depth.at))
        ]
        for weight, x in (sides, reversed(sides)):
            if found := _rows_at(self.tracer, weight):
                expert = Axis("expert", nodes.shape(found[0])[0])
                each = weight.moved(found[0], 0, expert.at)
                if stack := _stack(self.tracer, each, expert, feature, depth):
                    return _Product(x, depth, stack, found[1])
        return None

    def product(self, e: Element, feature: Index, name: str) -> _Product | None:
        """`e` as output `feature` of a row's expert, whose input gets an axis called `name`."""
        op = self.tracer.op(e := self._unmasked(e))
        if op != ("bmm" if self.sort is None else "_grouped_mm") or not self._is_row(e):
            return None
        return (self._batched if self.sort is None else self._grouped)(e, feature, name)


def is_result(tracer: Tracer, e: Element) -> bool:
    """Whether `e` looks like an expert's result rather than its weight in the sum."""
    return tracer.op(e) in (*PRODUCTS, "index_copy")


def experts(tracer: Tracer, e: Element, rows: list[Axis], slot: Axis, width: Axis) -> Experts:
    """`e` is the result, over `width`, of the expert in a token's `slot`."""
    pairs = _Pairs(tracer, rows, slot)
    down = pairs.product(pairs.unsorted(e), width.at, "inner")
    if down is None or down.x.depends_on(width):
        raise mismatch("the experts do not end in a product by a stack of weights", e)
    gated, inner = clamped_swiglu(tracer, down.x), down.depth
    if gated is None:
        raise mismatch("the experts are not SwiGLU", down.x)
    gate, up = (
        pairs.product(half, inner.at + start, "depth")
        for half, start in ((gated.gate, ZERO), (gated.up, inner.size))
    )
    if gate is None or gate != up or gate.expert != down.expert:
        raise mismatch("an expert's gate and up are not the halves of one product", down.x)
    held = nodes.shape(down.stack.values)[0]
    shapes = [nodes.shape(product.stack.values) for product in (gate, down)]
    if pairs.skipped_from - {held}:
        raise mismatch("the results of some experts are left out", down.x)
    if shapes != [(held, 2 * inner.size, width.size), (held, width.size, inner.size)]:
        raise mismatch("the experts use a part of their weights", down.x)
    x = pairs.of_token(gate.x)
    if x is None or x.depends_on(slot, inner):
        raise mismatch("a token's experts do not all read that token", gate.x)
    return Experts(x, gate.depth, down.expert, gate.stack, down.stack, gated.limit)


def quantized_experts(
    tracer: Tracer, e: Element, width: Axis
) -> tuple[Experts, Element, Axis] | None:
    """With the weight of each slot, if `e` is their weighted sum in one node."""
    if tracer.op(e) != "quantized_experts" or not covers(e, 1, width):
        return None
    hidden, chosen, weights, formats, *stacks, limit = nodes.arguments(e.node).values()
    if any(x.op not in ("placeholder", "get_attr") for stack in stacks for x in stack if x):
        raise mismatch(
            "the experts' weights are computed in the graph: store them as they are used", e
        )
    slot, depth = Axis("slot", nodes.shape(chosen)[1]), Axis("depth", width.size)
    x, expert, weight = (
        tracer.source(e.moved(arg, 1, axis.at))
        for arg, axis in ((hidden, depth), (chosen, slot), (weights, slot))
    )
    gate_up, down = (
        Weight(FORMATS[name], values, scale, None, *rest)
        for name, (values, scale, *rest) in zip(formats.split(), stacks, strict=True)
    )
    return Experts(x, depth, expert, gate_up, down, limit), weight, slot


class Share(NamedTuple):
    """A slot's expert among all, and its weight. The stacks hold the experts from `first` on."""

    expert: Element
    weight: Element
    first: int


def share(tracer: Tracer, found: Experts, weight: Element) -> Share | None:
    """If the experts that other ranks hold get no weight, and a number past this rank's own."""
    local, held = found.expert, nodes.shape(found.down.values)[0]
    if tracer.op(local) == "clamp" and local.node.args[1:] == (0, held - 1):
        local = tracer.input(local)
    masked = filled_where(tracer, weight, 0)
    if masked and with_number(tracer, masked[1], "ge") == (local, held):
        masked = filled_where(tracer, masked[0], 0)
    if not masked or tracer.op(local) != "where" or local.node.args[1:2] != (held,):
        return None
    weight, elsewhere = masked
    owner = with_number(tracer, elsewhere, "ne")
    if not owner or tracer.input(local) != elsewhere or not nodes.is_tensor(local.node.args[2]):
        return None
    within = with_number(tracer, tracer.input(local, 2), "remainder")
    if within and within[1] == held and within == with_number(tracer, owner[0], "floor_divide"):
        return Share(within[0], weight, owner[1] * held)
    return None
