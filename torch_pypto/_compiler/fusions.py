"""Each way to replace a part of the graph with one op: what it covers, and its arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import _dense_cache
from .._contracts import dense
from .._contracts.contract import Contract
from .._errors import DeclinedError, Reason
from . import nodes
from .attention import Attention, Axes, Mask
from .builder import Builder, aten
from .cache import CacheWrite
from .elements import Element
from .indices import Axis
from .primitives import Linear, Norm
from .rope import Rope, Table
from .stages import Back, Front, Head

Named = dict[str, Any]


@dataclass(frozen=True)
class Fusion:
    """`out` and the cache writes are computed from `activations`, with `operands` alongside."""

    contract: Contract
    out: Node
    activations: list[Node]
    operands: list[Node]
    arguments: Callable[[Builder], Named]
    finish: Callable[[Builder, Node], Node]  # from the op's result to a stand-in for `out`
    writes: list[CacheWrite] = field(default_factory=list)

    @property
    def writers(self) -> list[Node]:
        return [write.writer for write in self.writes if write.writer is not None]


def _token_count(rows: list[Axis]) -> Any:
    return math.prod(axis.size for axis in rows)


def _matrix(b: Builder, e: Element, rows: list[Axis], width: Axis, dtype: torch.dtype) -> Node:
    return b.tokens(e, [*rows, width], [_token_count(rows), width.size], dtype)


def _projections(b: Builder, dtype: torch.dtype, **projections: Linear) -> Named:
    named = {}
    for name, projection in projections.items():
        named[f"{name}_weight"] = b.parameter(
            projection.weight, torch.int8 if projection.scale else dtype
        )
        named[f"{name}_weight_scale"] = b.parameter(projection.scale, torch.float32)
        named[f"{name}_bias"] = b.parameter(projection.bias, dtype)
    return named


def _gain(b: Builder, norm: Norm | None, dtype: torch.dtype) -> Node | None:
    return b.parameter(norm and norm.weight, dtype)


def _float_weights(*projections: Linear) -> list[Node]:
    return [projection.weight.node for projection in projections if projection.scale is None]


def _check_dtypes(dtype: torch.dtype, *tensors: Node | None) -> None:
    """A cast of a weight or a cache at every step would cost more than fusing saves."""
    for node in filter(None, tensors):
        if (found := nodes.value(node).dtype) != dtype:
            raise DeclinedError(Reason.DTYPE, f"the layer mixes {dtype} with {found}")


def joined_table(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    """[batch, token, pair] twice -> fp32 [tokens, head_dim]"""
    both = torch.stack([first, second], -1 if interleaved else -2)
    return both.float().view(-1, 2 * first.shape[-1])


def _rope_table(b: Builder, tables: tuple[Table, Table], rope: Rope, axes: Axes) -> Node:
    halves = [b.view(table.element, [*axes.rows, rope.pair]) for table in tables]
    halves = [
        half if table.part is None else b.shared((aten.real, aten.imag)[table.part].default, half)
        for half, table in zip(halves, tables, strict=True)
    ]
    return b.shared(joined_table, *halves, rope.interleaved)


def unwritten(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _pages(b: Builder, write: CacheWrite, axes: Axes, like: Tensor) -> Node:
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


def _slots(b: Builder, write: CacheWrite, axes: Axes, device: torch.device) -> Node:
    batch, each = b.size(axes.batch.size), b.size(axes.token.size)
    capacity = each if write.capacity is None else b.size(write.capacity)
    if write.positions is None:
        return b.shared(_dense_cache.slots_from, b.size(write.start), each, batch, capacity, device)
    positions = write.positions
    if write.writer is not None and nodes.name(write.writer) == "index_put_":
        positions = b.shared(from_the_start, positions, capacity)
    return positions if batch == 1 else b.shared(_dense_cache.slots_at, positions, batch, capacity)


def from_the_start(positions: Tensor, size: int) -> Tensor:
    """Indexing counts a negative position from the end, whereas a slot of -1 writes nothing."""
    return positions.where(positions >= 0, positions + size)


def _front_arguments(b: Builder, front: Front, axes: Axes, like: Tensor) -> Named:
    dtype, rope, head_norm = like.dtype, front.q.rope, front.q.norm or front.k.norm
    return {
        "hidden": _matrix(b, front.norm.x, axes.rows, front.v.depth, dtype),
        "attn_norm": _gain(b, front.norm, dtype),
        "attn_norm_bias": b.parameter(front.norm.bias, dtype),
        **_projections(b, dtype, q=front.q.projection, k=front.k.projection, v=front.v),
        "q_norm": _gain(b, front.q.norm, dtype),
        "k_norm": _gain(b, front.k.norm, dtype),
        "cos": _rope_table(b, rope.cos, rope, axes),
        "sin": _rope_table(b, rope.sin, rope, axes),
        "key_cache": _pages(b, front.keys, axes, like),
        "value_cache": _pages(b, front.values, axes, like),
        "slots": _slots(b, front.keys, axes, like.device),
        "eps": front.norm.eps,
        "qk_eps": head_norm.eps if head_norm and head_norm.eps != front.norm.eps else None,
        "interleaved": rope.interleaved,
    }


def _attention_arguments(
    b: Builder, attention: Attention, mask: Mask | None, device: torch.device
) -> Named:
    axes = attention.axes
    batch, each, context = (b.size(axis.size) for axis in (*axes.rows, axes.position))
    named: Named = {"block_table": b.shared(_dense_cache.block_table, batch, device)}
    if axes.token.size != 1:
        named["query_starts"] = b.shared(_dense_cache.query_starts, batch, each, device)
    if mask is None:
        lengths = b.shared(
            _dense_cache.unmasked_lengths, batch, each, context, attention.causal, device
        )
        return named | {"lengths": lengths}
    whole = b.view(mask.element, [*axes.rows, axes.position])
    added = b.shared(_dense_cache.additive_mask, whole, mask.if_true, mask.if_false)
    return named | {"mask": added, "lengths": b.shared(_dense_cache.masked_lengths, added)}


def _back_arguments(b: Builder, back: Back, dtype: torch.dtype) -> Named:
    projections = _projections(b, dtype, o=back.o, gate=back.gate, up=back.up, down=back.down)
    return projections | {
        "mlp_norm": _gain(b, back.norm, dtype),
        "mlp_norm_bias": b.parameter(back.norm.bias, dtype),
        "eps": back.norm.eps,
    }


def _front_operands(front: Front, dtype: torch.dtype) -> list[Node]:
    projections, writes = (
        (front.q.projection, front.k.projection, front.v),
        (front.keys, front.values),
    )
    _check_dtypes(dtype, *_float_weights(*projections), *(w.writer for w in writes))
    _check_dtypes(dtype, *(w.target for w in writes if w.start != 0))
    tables = [table.element.node for table in (*front.q.rope.cos, *front.q.rope.sin)]
    return [*tables, *filter(None, (front.keys.positions, front.keys.target, front.values.target))]


def _check_back(back: Back, dtype: torch.dtype) -> None:
    _check_dtypes(dtype, back.out, *_float_weights(back.o, back.gate, back.up, back.down))


def _shaped_like(out: Node) -> Callable[[Builder, Node], Node]:
    return lambda b, result: b.cast(b.reshape(result, nodes.shape(out)), nodes.value(out).dtype)


def _heads_first(out: Node, axes: Axes) -> Callable[[Builder, Node], Node]:
    def finish(b: Builder, result: Node) -> Node:
        shape = (axes.batch.size, axes.token.size, axes.kv_head.size * axes.group.size, axes.d.size)
        heads = b.call(aten.transpose.int, b.reshape(result, shape), 1, 2)
        # Later views were traced against the strides that this node had.
        same = b.call(aten.contiguous.default, heads) if nodes.value(out).is_contiguous() else heads
        return b.cast(same, nodes.value(out).dtype)

    return finish


def whole_layer(front: Front, attention: Attention, mask: Mask | None, back: Back) -> Fusion:
    like = nodes.value(attention.out.node)
    _check_back(back, like.dtype)

    def arguments(b: Builder) -> Named:
        return (
            _front_arguments(b, front, attention.axes, like)
            | _attention_arguments(b, attention, mask, like.device)
            | _back_arguments(b, back, like.dtype)
            | {"scale": attention.scale * front.query_scale}
        )

    return Fusion(
        dense.DECODE_LAYER if attention.axes.token.size == 1 else dense.PREFILL_LAYER,
        back.out,
        [front.norm.x.node],
        _front_operands(front, like.dtype) + ([mask.element.node] if mask else []),
        arguments,
        _shaped_like(back.out),
        [front.keys, front.values],
    )


def qkv_rope_cache(front: Front, attention: Attention) -> Fusion | None:
    query, like = attention.query.node, nodes.value(attention.out.node)
    if (
        front.keys.writer is None
        or front.query_scale != 1
        or nodes.shape(query) != nodes.shape(attention.out.node)
    ):
        return None
    return Fusion(
        dense.QKV_ROPE_CACHE,
        query,
        [front.norm.x.node],
        _front_operands(front, like.dtype),
        lambda b: _front_arguments(b, front, attention.axes, like),
        _heads_first(query, attention.axes),
        [front.keys, front.values],
    )


def paged_attention(
    attention: Attention, keys: Element, values: Element, mask: Mask | None
) -> Fusion:
    axes, out = attention.axes, attention.out.node
    like = nodes.value(out)
    _check_dtypes(like.dtype, keys.node, values.node)

    def arguments(b: Builder) -> Named:
        order = [axes.batch, axes.position, axes.kv_head, axes.d]
        shape = [_token_count(axes.rows), axes.kv_head.size * axes.group.size, axes.d.size]
        by_head = [*axes.rows, axes.kv_head, axes.group, axes.d]
        return _attention_arguments(b, attention, mask, like.device) | {
            "query": b.tokens(attention.query, by_head, shape, like.dtype),
            "key_cache": b.view(keys, order),
            "value_cache": b.view(values, order),
            "scale": attention.scale,
        }

    operands = [keys.node, values.node, *([mask.element.node] if mask else [])]
    finish = _heads_first(out, axes)
    return Fusion(dense.PAGED_ATTENTION, out, [attention.query.node], operands, arguments, finish)


def output_mlp(back: Back) -> Fusion:
    dtype = nodes.value(back.out).dtype
    _check_back(back, dtype)

    def arguments(b: Builder) -> Named:
        return _back_arguments(b, back, dtype) | {
            "hidden": _matrix(b, back.hidden, back.rows, back.width, dtype),
            "attended": _matrix(b, back.o.x, back.rows, back.o.depth, dtype),
        }

    activations = [back.hidden.node, back.o.x.node]
    return Fusion(dense.OUTPUT_MLP, back.out, activations, [], arguments, _shaped_like(back.out))


def lm_head(head: Head) -> Fusion:
    dtype = nodes.value(head.out).dtype
    _check_dtypes(dtype, *_float_weights(head.projection))

    def arguments(b: Builder) -> Named:
        return _projections(b, dtype, head=head.projection) | {
            "hidden": _matrix(b, head.norm.x, head.rows, head.projection.depth, dtype),
            "final_norm": _gain(b, head.norm, dtype),
            "final_norm_bias": b.parameter(head.norm.bias, dtype),
            "eps": head.norm.eps,
        }

    return Fusion(
        dense.LM_HEAD, head.out, [head.norm.x.node], [], arguments, _shaped_like(head.out)
    )
