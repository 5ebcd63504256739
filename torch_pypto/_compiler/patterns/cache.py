"""Recognises how a step's keys or values reach the tensor that attention reads."""

import math
from dataclasses import dataclass

from torch.fx import Node

from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.elements import Element, Tracer, position
from ..graph.indices import Axis, Size, flatten
from .attention import Axes


@dataclass(frozen=True)
class CacheWrite:
    """`new` is stored by `writer` in `target`, along `dim`, at `positions` or from `start`.

    With no writer, attention reads the new keys alone. A writer that is a `cat` makes a longer copy
    of `target`.
    """

    new: Element
    writer: Node | None = None
    target: Node | None = None
    dim: int = 2
    start: Size = 0
    positions: Node | None = None

    @property
    def grows(self) -> bool:
        return self.writer is not None and not nodes.written(self.writer)

    @property
    def capacity(self) -> Size | None:
        holder = self.writer if self.grows else self.target
        return None if holder is None else nodes.shape(holder)[self.dim]


def _decline(detail: str) -> DeclinedError:
    return DeclinedError(Reason.CACHE, detail)


def _element(node: Node, dim: int, axes: Axes, new: bool) -> Element:
    """Of a [batch, kv_head, position, d] tensor or, with `dim` 1, [batch, position, kv_head, d]."""
    middle = [axes.kv_head.at, (axes.token if new else axes.position).at]
    return Element(node, (axes.batch.at, *(middle if dim == 2 else reversed(middle)), axes.d.at))


def _fits(node: Node, dim: int, axes: Axes) -> bool:
    shape = nodes.shape(node)
    others = (axes.batch.size, axes.kv_head.size, axes.d.size)
    return len(shape) == 4 and dim in (1, 2) and shape[:dim] + shape[dim + 1 :] == others


def _new(node: Node, dim: int, axes: Axes) -> Element:
    if not _fits(node, dim, axes) or nodes.shape(node)[dim] != axes.token.size:
        raise _decline("the cache is not written one key for each query token")
    return _element(node, dim, axes, new=True)


def _appended(cat: Element, axes: Axes) -> CacheWrite | None:
    named = nodes.arguments(cat.node)
    dim = named["dim"] % len(cat.at)
    if len(named["tensors"]) != 2 or not _fits(cat.node, dim, axes):
        return None
    if cat != _element(cat.node, dim, axes, new=False):
        return None
    past, new = named["tensors"]
    start = nodes.shape(past)[dim] if len(nodes.shape(past)) == 4 else 0
    return CacheWrite(_new(new, dim, axes), cat.node, past, dim, start)


def _stored(writer: Node, axes: Axes) -> CacheWrite:
    op, named = nodes.name(writer), nodes.arguments(writer)
    if op == "index_copy_":
        dim = named["dim"] % 4
        new = _new(named["source"], dim, axes)
        return CacheWrite(new, writer, named["self"], dim, positions=named["index"])
    if op == "index_put_" and not named["accumulate"]:
        indexed = [(dim, index) for dim, index in enumerate(named["indices"]) if index is not None]
        dim, index = indexed[0]
        if len(indexed) == 1 and nodes.value(index).is_signed():
            return CacheWrite(
                _new(named["values"], dim, axes), writer, named["self"], dim, positions=index
            )
    if op == "copy_" and nodes.name(named["self"]) in ("slice", "narrow"):
        part = nodes.arguments(named["self"])
        target, dim = part["self"], part["dim"] % 4
        start = position(part["start"], nodes.shape(target)[dim])
        whole = nodes.shape(named["self"]) == nodes.shape(named["src"])
        if start is not None and part.get("step", 1) == 1 and whole:
            return CacheWrite(_new(named["src"], dim, axes), writer, target, dim, start)
    raise _decline(f"the cache is written by {op or writer.target} in a way that is not recognised")


def cache_write(tracer: Tracer, read: Element, axes: Axes) -> CacheWrite:
    """`read` is attention's key or value."""
    timeline = tracer.timeline

    def is_appended(e: Element) -> bool:
        return tracer.op(e) == "cat" and nodes.arguments(e.node)["dim"] % len(e.at) != len(e.at) - 1

    source = tracer.source(read, stop=is_appended)
    if is_appended(source) and (found := _appended(source, axes)):
        return found
    source = tracer.source(source)
    earlier = [
        w for w in timeline.writes(source.node) if timeline.time[w] < timeline.time[tracer.now]
    ]
    # One tensor may hold the keys and the values, or every layer's.
    for writer in reversed(earlier[-2:]):
        found = _stored(writer, axes)
        assert found.target is not None
        if (
            _fits(found.target, found.dim, axes)
            and tracer.source(_element(found.target, found.dim, axes, new=False)) == source
            and (found.positions is None or nodes.shape(found.positions) == (axes.token.size,))
        ):
            return found
    if earlier or axes.position.size != axes.token.size:
        raise _decline("attention reads keys or values that this step does not write to a cache")
    return CacheWrite(read.replace(axes.position, axes.token.at))


def indexed_write(
    tracer: Tracer, e: Element, batch: Axis, entry: Axis, d: Axis
) -> tuple[CacheWrite, Axis, list[Element]]:
    """How a [batch, entry, d] cache gets a step's rows: the write, their axis, and their indices.

    If the rows are all there is, the write has no target and there are no indices.
    """
    e, time = tracer.source(e), tracer.timeline.time
    whole, shape = (batch.at, entry.at, d.at), (batch.size, entry.size, d.size)
    writers = [w for w in tracer.timeline.writes(e.node) if time[w] < time[tracer.now]]
    if not writers:
        group, own = Axis("group", entry.size), nodes.shape(e.node)
        if flatten(e.at, own) == flatten(whole, shape) and math.prod(own) == math.prod(shape):
            return CacheWrite(e.replace(entry, group.at), e.node), group, []
    elif nodes.name(writer := writers[-1]) == "index_put_":
        target, indices, values, accumulates = nodes.arguments(writer).values()
        if (
            not accumulates
            and len(indices) == 2
            and all(indices)
            and nodes.shape(target) == shape
            and tracer.source(Element(target, whole)) == e
            and all(len(nodes.shape(at)) <= 2 and nodes.value(at).is_signed() for at in indices)
            and nodes.shape(indices[1])[:-1] == (batch.size,)
            and len(nodes.shape(values)) <= 3
        ):
            group = Axis("group", nodes.shape(indices[1])[1])
            where = [Element(writer, (batch.at, group.at)).operand(at) for at in indices]
            new = Element(writer, (batch.at, group.at, d.at)).operand(values)
            return CacheWrite(new, writer, target), group, where
    line = nodes.source_line([e.node, *writers][-1])
    raise DeclinedError(
        Reason.CACHE, "the entries are cached in a way that is not recognised", line
    )
