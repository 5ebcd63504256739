"""Builds the arguments that many ops share, from what was recognised."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from ..._ops.operands import Operands
from ..._ops.weights import FLOAT, Adapter, Weight
from ..._runtime import unpaged
from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.builder import Builder, aten
from ..graph.elements import Element, Rows
from ..graph.indices import Axis
from ..patterns.attention import Attention, Axes, Mask
from ..patterns.cache import CacheWrite
from ..patterns.feed_forward import Mlp
from ..patterns.rope import Rope, Table
from ..patterns.stages import Back, Block

Arguments = Operands[Node]


def token_count(rows: list[Axis]) -> Any:
    return math.prod(axis.size for axis in rows)


def token_matrix(b: Builder, e: Element, rows: list[Axis], width: Axis, dtype: torch.dtype) -> Node:
    return b.tokens(e, [*rows, width], [token_count(rows), width.size], dtype)


class Projecting(Protocol):
    @property
    def weight(self) -> Weight[Rows]: ...


def weight(b: Builder, projection: Projecting, dtype: torch.dtype) -> Weight[Node]:
    form, values, scale, bias, order, adapter = projection.weight
    wide = nodes.value(scale.node).dtype if scale and form.is_named else torch.float32
    return Weight(
        form,
        b.parameter(values, form.dtype or dtype),
        optional(b, scale, wide),
        optional(b, bias, dtype),
        optional(b, order, torch.int32),
        _adapter(b, adapter, dtype),
    )


def _adapter(b: Builder, found: Adapter[Rows] | None, dtype: torch.dtype) -> Adapter[Node] | None:
    if found is None:
        return None
    return Adapter(model_or_fp32(b, found.a, dtype), model_or_fp32(b, found.b, dtype), found.scale)


def optional(b: Builder, rows: Rows | None, dtype: torch.dtype) -> Node | None:
    return None if rows is None else b.parameter(rows, dtype)


def model_or_fp32(b: Builder, rows: Rows, dtype: torch.dtype) -> Node:
    """For an argument that may have either dtype."""
    return b.parameter(rows, dtype if nodes.value(rows.node).dtype == dtype else torch.float32)


def plain_weight(b: Builder, rows: Rows, dtype: torch.dtype) -> Weight[Node]:
    return Weight(FLOAT, model_or_fp32(b, rows, dtype))


def float_weight(b: Builder, projection: Projecting, dtype: torch.dtype) -> Weight[Node]:
    """Of one with no bias, for an argument that takes no other format and may be fp32."""
    found = projection.weight
    return plain_weight(b, found.values, dtype)._replace(adapter=_adapter(b, found.adapter, dtype))


def float_weights(*projections: Projecting) -> list[Node]:
    return [each.weight.values.node for each in projections if each.weight.format is FLOAT]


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
    batch, tokens = b.size(axes.batch.size), b.size(axes.token.size)
    capacity = tokens if write.capacity is None else b.size(write.capacity)
    if write.positions is None:
        return b.shared(unpaged.slots_from, b.size(write.start), tokens, batch, capacity, device)
    positions = write.positions
    if write.writer is not None and nodes.name(write.writer) == "index_put_":
        positions = b.shared(from_the_start, positions, capacity)
    return positions if batch == 1 else b.shared(unpaged.slots_at, positions, batch, capacity)


def from_the_start(positions: Tensor, size: int) -> Tensor:
    """Indexing counts a negative position from the end, whereas a slot of -1 writes nothing."""
    return positions.where(positions >= 0, positions + size)


def attention_arguments(
    b: Builder, attention: Attention, mask: Mask | None, device: torch.device
) -> Arguments:
    axes = attention.axes
    batch, tokens, context = (b.size(axis.size) for axis in (*axes.rows, axes.position))
    found = Arguments(block_table=b.shared(unpaged.block_table, batch, device))
    if axes.token.size != 1:
        found.query_starts = b.shared(unpaged.query_starts, batch, tokens, device)
    if mask is None:
        sizes = batch, tokens, context
        found.lengths = b.shared(unpaged.unmasked_lengths, *sizes, attention.causal, device)
    else:
        whole = b.view(mask.element, [*axes.rows, axes.position])
        found.mask = b.shared(unpaged.additive_mask, whole, mask.if_true, mask.if_false)
        found.lengths = b.shared(unpaged.masked_lengths, found.mask)
    return found


def shaped_like(out: Node) -> Callable[[Builder, Node], Node]:
    return lambda b, result: b.cast(b.reshape(result, nodes.shape(out)), nodes.value(out).dtype)


def back_arguments(b: Builder, back: Back) -> Arguments:
    dtype = nodes.value(back.out).dtype
    return Arguments(
        o=weight(b, back.o, dtype),
        mlp_norm=b.parameter(back.norm.weight, dtype),
        mlp_norm_bias=optional(b, back.norm.bias, dtype),
        eps=back.norm.eps,
        zero_centered=back.norm.zero_centered,
    )


def output_arguments(b: Builder, back: Back) -> Arguments:
    """Those of an op that begins at the output projection, up to its feed-forward block."""
    dtype = nodes.value(back.out).dtype
    return back_arguments(b, back) | Arguments(
        hidden=token_matrix(b, back.hidden, back.rows, back.width, dtype),
        attended=token_matrix(b, back.o.x, back.rows, back.o.depth, dtype),
    )


def mlp_arguments(b: Builder, mlp: Mlp, dtype: torch.dtype) -> Arguments:
    return Arguments(
        gate=weight(b, mlp.gate, dtype),
        up=weight(b, mlp.up, dtype),
        down=weight(b, mlp.down, dtype),
    )


def heads_first(out: Node, axes: Axes) -> Callable[[Builder, Node], Node]:
    def finish(b: Builder, result: Node) -> Node:
        shape = (axes.batch.size, axes.token.size, *nodes.shape(out)[1::2])
        heads = b.call(aten.transpose.int, b.reshape(result, shape), 1, 2)
        # Later views were traced against the strides that this node had.
        same = b.call(aten.contiguous.default, heads) if nodes.value(out).is_contiguous() else heads
        return b.cast(same, nodes.value(out).dtype)

    return finish


def block_arguments(b: Builder, block: Block) -> Arguments:
    return Arguments(
        hidden=token_matrix(b, block.norm.x, block.rows, block.depth, block.dtype),
        mlp_norm=b.parameter(block.norm.weight, block.dtype),
        mlp_norm_bias=optional(b, block.norm.bias, block.dtype),
        eps=block.norm.eps,
        zero_centered=block.norm.zero_centered,
        residual=False,
    )
