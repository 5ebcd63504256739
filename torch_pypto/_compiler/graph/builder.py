"""Adds nodes to a graph: the arguments of a fused op, and the op."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._sympy.functions import FloorDiv, Max, Min

from . import nodes
from .elements import Element, Rows
from .indices import Axis, Size, flatten

aten = torch.ops.aten
_JOINS: dict[type, Callable[..., Any]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: operator.floordiv,
    Max: torch.sym_max,
    Min: torch.sym_min,
}


def strided(
    tensor: Tensor, sizes: Sequence[int], steps: Sequence[Sequence[int]], first: Sequence[int]
) -> Tensor:
    """A view from the index `first`, whose axis i moves by steps[i] along the dimensions."""
    own = tensor.stride()
    strides = [sum(map(operator.mul, step, own)) for step in steps]
    return tensor.as_strided(
        sizes, strides, tensor.storage_offset() + sum(map(operator.mul, first, own))
    )


def _hashable(value: Any) -> Hashable:
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value


class Builder:
    """New nodes go before `cursor`, and get a fake value like the graph's own."""

    def __init__(self, graph: Graph, timeline: nodes.Timeline) -> None:
        self.graph, self.timeline = graph, timeline
        self.cursor: Node = timeline.nodes[-1]
        self.replaced: dict[Node, Node] = {}
        self._shared: dict[Hashable, Node] = {}
        self._sizes = {
            nodes.integer(node): node
            for node in reversed(timeline.nodes)
            if isinstance(node.meta.get("val"), torch.SymInt) and node.op == "placeholder"
        }

    def call(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: self.replaced.get(node, node))
        with self.graph.inserting_before(self.cursor):
            node = self.graph.call_function(target, args, kwargs)
        fake_args, fake_kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
        node.meta["val"] = target(*fake_args, **fake_kwargs)
        return node

    def shared(self, target: Callable[..., Any], *args: Any) -> Node:
        """A pure call, which later layers reuse."""
        key, inputs = (target, _hashable(args)), list[Node]()
        torch.fx.map_arg(args, inputs.append)
        known = self._shared.get(key)
        writes = (write for node in inputs for write in self.timeline.writes(node))
        # A write that was erased has moved into an op, and so to a later time.
        if known is None or not known < self.cursor or any(w._erased or known < w for w in writes):
            known = self._shared[key] = self.call(target, *args)
        return known

    def is_given(self, size: Size) -> bool:
        """Whether it is a symbol among the graph's inputs, or can be worked out from such."""
        if type(size) not in _JOINS:
            return size in self._sizes
        return all(term.is_Integer or self.is_given(term) for term in size.args)

    def size(self, size: Size) -> Node | int:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._sizes:
            return self._sizes[size]
        if join := _JOINS.get(type(size)):
            return reduce(lambda a, b: self.shared(join, a, b), map(self.size, size.args))
        for node in self.timeline.nodes:
            if not node._erased and nodes.is_tensor(node) and size in nodes.shape(node):
                return self.shared(aten.sym_size.int, node, nodes.shape(node).index(size))
        raise LookupError(f"no tensor has the size {size}")

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if nodes.value(node).dtype == dtype else self.call(aten.to.dtype, node, dtype)

    def reshape(self, node: Node, shape: Sequence[Size]) -> Node:
        node = self.replaced.get(node, node)
        if node.target is aten.reshape.default and node not in self.timeline.time:
            node = node.all_input_nodes[0]  # the last layer's result, which we reshaped ourselves
        if all(a - b == 0 for a, b in zip(nodes.shape(node), shape, strict=False)) and len(
            shape
        ) == len(nodes.shape(node)):
            return node
        return self.call(aten.reshape.default, node, [self.size(size) for size in shape])

    def view(self, e: Element, axes: Sequence[Axis]) -> Node:
        """The element for every value of `axes`, as a tensor with those dimensions. No copy."""
        sizes = [self.size(axis.size) for axis in axes]
        steps = [[self.size(at.step(axis)) for at in e.at] for axis in axes]
        return self.shared(strided, e.node, sizes, steps, [self.size(at.offset) for at in e.at])

    def tokens(
        self, e: Element, axes: Sequence[Axis], shape: Sequence[Size], dtype: torch.dtype
    ) -> Node:
        """Like `view`, reshaped to `shape`."""
        own, sizes = nodes.shape(e.node), tuple(axis.size for axis in axes)
        in_order = flatten(e.at, own) == flatten(tuple(axis.at for axis in axes), sizes)
        whole = all(at.largest() + 1 - size == 0 for at, size in zip(e.at, own, strict=True))
        return self.cast(
            self.reshape(e.node if in_order and whole else self.view(e, axes), shape), dtype
        )

    def parameter(self, rows: Rows, dtype: torch.dtype) -> Node:
        node = rows.node
        if rows.size != nodes.shape(node)[0]:
            node = self.call(aten.narrow.default, node, 0, rows.start, rows.size)
        return self.cast(node, dtype)
