"""Masks, positions and tables as formulas, so that what they mean can be compared."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.functions import Where

from . import nodes
from .elements import Element, Tracer
from .indices import Index

Formula: TypeAlias = Any

_NUMERIC: dict[str, Callable[..., Formula]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": lambda a, b: sympy.floor(a / b),
    "clamp_min": sympy.Max,
    "where": Where,
    "masked_fill": lambda x, condition, value: Where(condition, value, x),
    "cos": sympy.Function("cosine"),
    "sin": sympy.Function("sine"),
}
_BOOLEAN: dict[str, Callable[..., Formula]] = {
    **{op: getattr(sympy, op.title()) for op in ("eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(("bitwise_not", "logical_not"), sympy.Not),
    **dict.fromkeys(("__and__", "bitwise_and", "logical_and"), sympy.And),
}


def of_index(at: Index) -> Formula:
    terms = (step * sympy.Symbol(a.name, integer=True, nonnegative=True) for a, step in at.terms)
    return sympy.Add(at.offset, *terms)


class Formulas:
    """What is not understood becomes a symbol, as does each element of an `opaque` node."""

    def __init__(self, tracer: Tracer, *opaque: Node) -> None:
        self._tracer, self._opaque = tracer, opaque
        self.elements: dict[Formula, Element] = {}

    def of(self, e: Element) -> Formula:
        e, timeline = self._tracer.source(e), self._tracer.timeline
        inputs = e.node.all_input_nodes
        # A symbol stands for what a tensor holds now.
        is_stale = any(timeline.changes(arg, e.node, self._tracer.now) for arg in inputs)
        found = None if is_stale or e.node in self._opaque else self._computed(e)
        if found is None:
            kind = {} if nodes.value(e.node).is_floating_point() else {"integer": True}
            found = sympy.Symbol(f"{e.node.name}{list(map(of_index, e.at))}", **kind)
            self.elements[found] = e
        return found

    def _argument(self, e: Element, arg: Any) -> Formula:
        if nodes.is_tensor(arg):
            return self.of(e.operand(arg))
        is_size = isinstance(arg, Node) and isinstance(arg.meta["val"], torch.SymInt)
        return sympy.sympify(nodes.integer(arg) if is_size else arg, strict=True)

    def _computed(self, e: Element) -> Formula | None:
        op, dtype = self._tracer.op(e), nodes.value(e.node).dtype
        if op in ("zeros", "new_ones"):
            return sympy.sympify((bool if dtype == torch.bool else int)(op == "new_ones"))
        if op in ("to", "_to_copy") and dtype.is_floating_point:
            return sympy.Function(str(dtype))(self._argument(e, e.node.args[0]))
        if op == "arange" and dtype == torch.int64:
            start, step = map(nodes.arguments(e.node).get, ("start", "step"), (0, 1))
            return self._argument(e, start) + self._argument(e, step) * of_index(e.at[0])
        if op == "diff" and dtype == torch.int64:
            x, order, dim, *ends = nodes.arguments(e.node).values()
            if order == 1 and not any(ends):
                return self.of(e.moved(x, dim, e.at[dim] + 1)) - self.of(Element(x, e.at))
        apply = (_BOOLEAN if dtype == torch.bool else _NUMERIC).get(op)
        wraps = dtype not in (torch.bool, torch.int64) and not dtype.is_floating_point
        if apply is None or e.node.kwargs or wraps:
            return None
        try:
            return apply(*(self._argument(e, arg) for arg in e.node.args))
        except (TypeError, ValueError):  # arithmetic on truth values, or a comparison with NaN
            return None
