"""Follows one element of a tensor back to where it was computed.

A recogniser asks what the element at, say, [batch, head, token, d] is made of. Views, copies,
casts, splits and joins only move it, so every spelling of a layout leads to the same Element.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from . import nodes
from .indices import ZERO, Axis, Index, Size, as_size, at_most, divide, flatten, unflatten


class Element(NamedTuple):
    """node[index]"""

    node: Node
    at: tuple[Index, ...]

    def replace(self, axis: Axis, by: Index) -> "Element":
        return Element(self.node, tuple(at.replace(axis, by) for at in self.at))

    def depends_on(self, *axes: Axis) -> bool:
        return any(at.step(axis) != 0 for at in self.at for axis in axes)

    def operand(self, arg: Node) -> "Element":
        """The element of `arg` that broadcasting pairs with this one."""
        shape = nodes.shape(arg)
        at = self.at[len(self.at) - len(shape) :]
        return Element(arg, tuple(ZERO if n == 1 else i for i, n in zip(at, shape, strict=True)))

    def moved(self, arg: Node, dim: int, *at: Index) -> "Element":
        """In `arg`, with `at` in place of the index on `dim`."""
        dim %= len(self.at)
        return Element(arg, (*self.at[:dim], *at, *self.at[dim + 1 :]))


Move = Callable[[Element, dict[str, Any]], Element | None]


def _same_order(e: Element, a: dict[str, Any]) -> Element | None:
    source = next(iter(a.values()))
    before, after = nodes.shape(source), nodes.shape(e.node)
    if [n for n in before if n != 1] == [n for n in after if n != 1]:
        kept = (at for at, n in zip(e.at, after, strict=True) if n != 1)
        return Element(source, tuple(ZERO if n == 1 else next(kept) for n in before))
    at = unflatten(flatten(e.at, after), before)
    return None if at is None else Element(source, at)


def _broadcast(e: Element, a: dict[str, Any]) -> Element | None:
    pairs = zip(reversed(nodes.shape(a["self"])), reversed(nodes.shape(e.node)), strict=False)
    return e.operand(a["self"]) if all(n in (1, m) for n, m in pairs) else None


def _transpose(e: Element, a: dict[str, Any]) -> Element | None:
    if len(e.at) < 2:
        return None
    at, first, second = list(e.at), a.get("dim0", -1), a.get("dim1", -2)
    at[first], at[second] = at[second], at[first]
    return Element(a["self"], tuple(at))


def _permute(e: Element, a: dict[str, Any]) -> Element:
    dims = [dim % len(e.at) for dim in a.get("dims", range(len(e.at))[::-1])]
    return Element(a["self"], tuple(e.at[dims.index(dim)] for dim in range(len(dims))))


def position(arg: Node | int | None, size: Size) -> Size | None:
    """An index into an axis of `size`, counted from its start; None if its sign is unknown."""
    at = nodes.integer(arg or 0)
    if at_most(0, at):
        return at
    return size + at if at_most(at, -1) and at_most(0, size + at) else None


def _slice(e: Element, a: dict[str, Any]) -> Element | None:
    source, dim = a["self"], a["dim"]
    size = nodes.shape(source)[dim]
    start = None if nodes.is_tensor(a["start"]) else position(a["start"], size)
    if start is None and a.get("step") == 1:  # the start may be clamped, but the length is known
        end = sys.maxsize if a["end"] is None else nodes.integer(a["end"])
        if end == sys.maxsize or at_most(end, -1):
            start = (size if end == sys.maxsize else size + end) - nodes.shape(e.node)[dim]
    if start is None:
        return None
    return e.moved(source, dim, e.at[dim] * nodes.integer(a.get("step", 1)) + start)


def _insert(e: Element, source: Node, dim: int, at: Size) -> Element:
    dim %= len(e.at) + 1
    return Element(source, (*e.at[:dim], Index(at), *e.at[dim:]))


def _select(e: Element, a: dict[str, Any]) -> Element | None:
    at = position(a["index"], nodes.shape(a["self"])[a["dim"]])
    return None if at is None else _insert(e, a["self"], a["dim"], at)


def _piece(e: Element, a: dict[str, Any]) -> Element | None:
    whole, which = a["self"], a["index"]
    if nodes.name(whole) not in nodes.SPLITS:
        return None
    named = nodes.arguments(whole)
    source, dim = named["self"], named["dim"]
    if nodes.name(whole) == "unbind":
        return _insert(e, source, dim, which)
    sizes = [as_size(piece.shape[dim]) for piece in whole.meta["val"]]
    overlap = nodes.name(whole) == "tensor_split" and sum(sizes) - nodes.shape(source)[dim] != 0
    return None if overlap else e.moved(source, dim, e.at[dim] + sum(sizes[:which]))


def _cat(e: Element, a: dict[str, Any]) -> Element | None:
    dim, start = a["dim"], 0
    for part in a["tensors"]:
        if len(nodes.shape(part)) != len(e.at):
            continue  # cat allows an empty vector among tensors of any rank
        stop = start + nodes.shape(part)[dim]
        if e.at[dim].within(start, stop):
            return e.moved(part, dim, e.at[dim] + -start)
        start = stop
    return None


def _stack(e: Element, a: dict[str, Any]) -> Element | None:
    which = e.at[a["dim"]]
    if which.terms or not isinstance(which.offset, int):
        return None
    return e.moved(a["tensors"][which.offset], a["dim"])


def _repeat_interleave(e: Element, a: dict[str, Any]) -> Element | None:
    if not isinstance(a.get("repeats"), int) or a["dim"] is None:
        return None
    inner, outer = divide(e.at[a["dim"]], a["repeats"])
    return e.moved(a["self"], a["dim"], outer) if inner.within(0, a["repeats"]) else None


def _repeat(e: Element, a: dict[str, Any]) -> Element | None:
    sizes, at = nodes.shape(a["self"]), e.operand(a["self"]).at
    inner = tuple(i if i.within(0, n) else divide(i, n)[0] for i, n in zip(at, sizes, strict=True))
    fits = all(i.within(0, n) for i, n in zip(inner, sizes, strict=True))
    return Element(a["self"], inner) if fits else None


def _unfold(e: Element, a: dict[str, Any]) -> Element:
    windows, dim = Element(a["self"], e.at[:-1]), a["dimension"]
    return windows.moved(a["self"], dim, windows.at[dim] * nodes.integer(a["step"]) + e.at[-1])


def _dropout(e: Element, a: dict[str, Any]) -> Element | None:
    return None if a["train"] and a["p"] != 0 else Element(a["input"], e.at)


_RESHAPES = (
    "view reshape _unsafe_view view_as reshape_as flatten unflatten squeeze unsqueeze "
    "atleast_2d contiguous clone alias detach to _to_copy type_as"
)
MOVES: dict[str, Move] = {
    **dict.fromkeys(_RESHAPES.split(), _same_order),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _broadcast),
    **dict.fromkeys(("transpose", "swapdims", "t", "mT"), _transpose),
    **dict.fromkeys(("permute", "numpy_T"), _permute),
    **dict.fromkeys(("slice", "narrow"), _slice),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    "select": _select,
    "getitem": _piece,
    "stack": _stack,
    "repeat": _repeat,
    "unfold": _unfold,
    "repeat_interleave": _repeat_interleave,
    "dropout": _dropout,
}


class Rows(NamedTuple):
    """Rows [start, start + size) of a graph input: all of a weight, or its part of a packed one."""

    node: Node
    start: int
    size: int


class Tracer:
    """Looks back from the node `now`, in a model whose tensors are `dtype`."""

    def __init__(self, timeline: nodes.Timeline, now: Node, dtype: torch.dtype) -> None:
        self.timeline, self.now, self.dtype = timeline, now, dtype

    def op(self, e: Element) -> str:
        """What computed the element: nothing that can be named, if it was overwritten since."""
        return "" if self.timeline.changes(e.node, e.node, self.now) else nodes.name(e.node)

    def source(self, e: Element, stop: Callable[[Element], bool] = lambda _: False) -> Element:
        """The earliest element that is known to be equal to `e`, or the first to meet `stop`."""
        while not stop(e) and (earlier := self._step(e)) is not None:
            e = earlier
        return e

    def scaled(self, e: Element) -> tuple[float, Element]:
        """`e` as a constant times an element."""
        e = self.source(e)
        op, args = self.op(e), e.node.args
        if op == "neg":
            factor = -1.0
        elif (
            op in ("mul", "div")
            and isinstance(args[1], int | float)
            and args[1]
            and not e.node.kwargs
        ):
            factor = args[1] if op == "mul" else 1 / args[1]
        else:
            return 1.0, e
        inner, e = self.scaled(self.input(e))
        return factor * inner, e

    def input(self, e: Element, which: int = 0) -> Element:
        """The source of an elementwise op's argument."""
        arg = e.node.args[which]
        assert isinstance(arg, Node)
        return self.source(e.operand(arg))

    def pair(self, e: Element, *ops: str) -> tuple[Element, Element] | None:
        """Both sources, if `e` is one of `ops` on two tensors."""
        args = e.node.args
        if (
            self.op(e) not in ops
            or e.node.kwargs
            or len(args) != 2
            or not all(map(nodes.is_tensor, args))
        ):
            return None
        return self.input(e, 0), self.input(e, 1)

    def _step(self, e: Element) -> Element | None:
        node, op = e.node, nodes.name(e.node)
        if op == "copy_" and isinstance(copied := node.args[1], Node):
            is_same = nodes.is_tensor(copied) and self._keeps_values(copied, node)
            is_stale = any(self.timeline.changes(side, node, self.now) for side in (node, copied))
            return e.operand(copied) if is_same and not is_stale else None
        if (targets := nodes.written(node)) and targets == [node.args[0]] and op.endswith("_"):
            return (
                Element(targets[0], e.at) if nodes.shape(targets[0]) == nodes.shape(node) else None
            )
        if op not in MOVES:
            return None
        named = (
            dict(zip(("self", "index"), node.args, strict=False))
            if op == "getitem"
            else nodes.arguments(node)
        )
        earlier = MOVES[op](e, named)
        if earlier is None or not self._keeps_values(earlier.node, node):
            return None
        if nodes.storage(earlier.node) != nodes.storage(node) and any(
            self.timeline.changes(side, node, self.now) for side in (node, earlier.node)
        ):
            return None
        return earlier

    def _keeps_values(self, before: Node, after: Node) -> bool:
        """A cast may round to the model's dtype, as the ops do, but to nothing coarser."""
        old, new = nodes.value(before), nodes.value(after)
        if old.device != new.device:
            return False
        if old.dtype == new.dtype:
            return True
        reinterprets = after.target is torch.ops.aten.view.dtype
        return (
            old.is_floating_point()
            and new.dtype in (self.dtype, torch.float32)
            and not reinterprets
        )
