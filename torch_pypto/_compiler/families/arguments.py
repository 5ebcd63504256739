"""Builds the arguments that many ops share, from what was recognised."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._runtime import unpaged
from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.builder import Builder, aten
from ..graph.elements import Element
from ..graph.indices import Axis
from ..patterns.attention import Attention, Axes, Mask
from ..patterns.cache import CacheWrite
from ..patterns.primitives import Linear, Norm, Rows
from ..patterns.rope import Rope, Table

Named = dict[str, Any]


def token_count(rows: list[Axis]) -> Any:
    return math.prod(axis.size for axis in rows)


def token_matrix(b: Builder, e: Element, rows: list[Axis], width: Axis, dtype: torch.dtype) -> Node:
    return b.tokens(e, [*rows, width], [token_count(rows), width.size], dtype)


def projection_arguments(b: Builder, dtype: torch.dtype, **projections: Linear) -> Named:
    named = {}
    for name, projection in projections.items():
        named[f"{name}_weight"] = b.parameter(
            projection.weight, torch.int8 if projection.scale else dtype
        )
        named[f"{name}_weight_scale"] = b.parameter(projection.scale, torch.float32)
        named[f"{name}_bias"] = b.parameter(projection.bias, dtype)
    return named


def gain(b: Builder, norm: Norm | None, dtype: torch.dtype) -> Node | None:
    return b.parameter(norm and norm.weight, dtype)


def model_or_fp32(b: Builder, rows: Rows | None, dtype: torch.dtype) -> Node | None:
    """For an argument that may have either dtype."""
    is_model = rows is not None and nodes.value(rows.node).dtype == dtype
    return b.parameter(rows, dtype if is_model else torch.float32)


def float_weights(*projections: Linear) -> list[Node]:
    return [projection.weight.node for projection in projections if projection.scale is None]


def check_dtypes(dtype: torch.dtype, *tensors: Node | None) -> None:
    """A cast of a weight or a cache at every step would cost more than fusing saves."""
    for node in filter(None, tensors):
        if (found := nodes.value(node).dtype) != dtype:
            raise DeclinedError(Reason.DTYPE, f"the layer mixes {dtype} with {found}")


def joined_table(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    """[batch, token, pair] twice -> fp32 [tokens, head_dim]"""
    both = torch.stack([first, second], -1 if interleaved else -2)
    return both.float().view(-1, 2 * first.shape[-1])


def rope_table(b: Builder, tables: tuple[Table, Table], rope: Rope, axes: Axes) -> Node:
    halves = [b.view(table.element, [*axes.rows, rope.pair]) for table in tables]
    halves = [
        half if table.part is None else b.shared((aten.real, aten.imag)[table.part].default, half)
        for half, table in zip(halves, tables, strict=True)
    ]
    return b.shared(joined_table, *halves, rope.interleaved)


def unwritten(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def pages(b: Builder, write: CacheWrite, axes: Axes, like: Tensor) -> Node:
    """The cache as [page, token, kv_head, head_dim]. A `cat` gives way to a buffer with room."""
    target, cursor = write.target, b.cursor
    if write.writer is None or write.grows:
        b.cursor = write.writer or cursor  # views of it may be taken before the layer ends
        shape = [axes.batch.size, axes.kv_head.size, axes.d.size]
        shape.insert(write.dim, axes.token.size)
        room = [b.size(size) for size in shape], like.dtype, like.device
        if target is not None and write.start != 0:
            target = b.call(torch.cat, [target, b.shared(unwritten, *room)], write.dim)
        else:
            target = b.call(unwritten, *room)
        b.cursor = cursor
    assert target is not None
    if write.writer is not None:
        b.replaced[write.writer] = b.replaced.get(target, target)
    return target if write.dim == 1 else b.call(torch.transpose, target, 1, 2)


def slots(b: Builder, write: CacheWrite, axes: Axes, device: torch.device) -> Node:
    batch, each = b.size(axes.batch.size), b.size(axes.token.size)
    capacity = each if write.capacity is None else b.size(write.capacity)
    if write.positions is None:
        return b.shared(unpaged.slots_from, b.size(write.start), each, batch, capacity, device)
    positions = write.positions
    if write.writer is not None and nodes.name(write.writer) == "index_put_":
        positions = b.shared(from_the_start, positions, capacity)
    return positions if batch == 1 else b.shared(unpaged.slots_at, positions, batch, capacity)


def from_the_start(positions: Tensor, size: int) -> Tensor:
    """Indexing counts a negative position from the end, whereas a slot of -1 writes nothing."""
    return positions.where(positions >= 0, positions + size)


def attention_arguments(
    b: Builder, attention: Attention, mask: Mask | None, device: torch.device
) -> Named:
    axes = attention.axes
    batch, each, context = (b.size(axis.size) for axis in (*axes.rows, axes.position))
    named: Named = {"block_table": b.shared(unpaged.block_table, batch, device)}
    if axes.token.size != 1:
        named["query_starts"] = b.shared(unpaged.query_starts, batch, each, device)
    if mask is None:
        lengths = b.shared(unpaged.unmasked_lengths, batch, each, context, attention.causal, device)
        return named | {"lengths": lengths}
    whole = b.view(mask.element, [*axes.rows, axes.position])
    added = b.shared(unpaged.additive_mask, whole, mask.if_true, mask.if_false)
    return named | {"mask": added, "lengths": b.shared(unpaged.masked_lengths, added)}


def shaped_like(out: Node) -> Callable[[Builder, Node], Node]:
    return lambda b, result: b.cast(b.reshape(result, nodes.shape(out)), nodes.value(out).dtype)
