"""Each way to replace a part of the graph with one op: what it covers, and its arguments."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import Node

from ...._ops.contract import Contract
from ...._ops.families import gqa
from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...graph.builder import Builder
from ...graph.elements import Element
from ...passes.region import Fusion
from ...patterns.attention import Attention, Axes, Mask
from ...patterns.feed_forward import Mlp
from ...patterns.primitives import Linear
from ...patterns.stages import Back, Block, Front, Head
from ..arguments import (
    Arguments,
    attention_arguments,
    back_arguments,
    block_arguments,
    check_dtypes,
    float_weights,
    heads_first,
    mlp_arguments,
    optional,
    output_arguments,
    pages,
    rope_table,
    shaped_like,
    slots,
    token_count,
    token_matrix,
    weight,
)


def _front_arguments(b: Builder, front: Front, axes: Axes, like: Tensor) -> Arguments:
    dtype, rope, head_norm = like.dtype, front.q.rope, front.q.norm or front.k.norm
    return Arguments(
        hidden=token_matrix(b, front.norm.x, axes.rows, front.v.depth, dtype),
        attn_norm=b.parameter(front.norm.weight, dtype),
        attn_norm_bias=optional(b, front.norm.bias, dtype),
        q=weight(b, front.q.projection, dtype),
        k=weight(b, front.k.projection, dtype),
        v=weight(b, front.v, dtype),
        q_norm=optional(b, front.q.norm and front.q.norm.weight, dtype),
        k_norm=optional(b, front.k.norm and front.k.norm.weight, dtype),
        cos=rope_table(b, rope.cos, rope, axes),
        sin=rope_table(b, rope.sin, rope, axes),
        key_cache=pages(b, front.keys, axes, like),
        value_cache=pages(b, front.values, axes, like),
        slots=slots(b, front.keys, axes, like.device),
        eps=front.norm.eps,
        qk_eps=head_norm.eps if head_norm and head_norm.eps != front.norm.eps else None,
        interleaved=rope.interleaved,
        zero_centered=front.norm.zero_centered,
        q_gated=front.gate is not None,
    )


def _front_operands(front: Front, dtype: torch.dtype) -> list[Node]:
    projections, writes = (
        (front.q.projection, front.k.projection, front.v),
        (front.keys, front.values),
    )
    check_dtypes(dtype, *float_weights(*projections), *(w.writer for w in writes))
    check_dtypes(dtype, *(w.target for w in writes if w.start != 0))
    tables = [table.element.node for table in (*front.q.rope.cos, *front.q.rope.sin)]
    return [*tables, *filter(None, (front.keys.positions, front.keys.target, front.values.target))]


def _check_mlp(mlp: Mlp, dtype: torch.dtype) -> None:
    if mlp.limit is not None:
        raise DeclinedError(Reason.PATTERN, "the MLP is not SwiGLU: it has clamp")
    check_dtypes(dtype, *float_weights(*mlp.projections))


def check_back(back: Back, mlp: Mlp, dtype: torch.dtype) -> None:
    _check_mlp(mlp, dtype)
    check_dtypes(dtype, back.out, *float_weights(back.o))


def _through_attention(
    contract: Contract,
    front: Front,
    attention: Attention,
    mask: Mask | None,
    out: Node,
    rest: Callable[[Builder], Arguments],
) -> Fusion:
    """An op that begins a layer, attends, and goes on to `out` with the `rest` of its arguments."""
    like = nodes.value(attention.out.node)

    def arguments(b: Builder) -> Arguments:
        return (
            _front_arguments(b, front, attention.axes, like)
            | attention_arguments(b, attention, mask, like.device)
            | Arguments(scale=attention.scale * front.query_scale)
            | rest(b)
        )

    operands = _front_operands(front, like.dtype) + ([mask.element.node] if mask else [])
    writes = [front.keys, front.values]
    return Fusion(contract, out, [front.norm.x.node], operands, arguments, shaped_like(out), writes)


def whole_layer(
    front: Front, attention: Attention, mask: Mask | None, back: Back, mlp: Mlp
) -> Fusion:
    dtype = nodes.value(attention.out.node).dtype
    check_back(back, mlp, dtype)

    def rest(b: Builder) -> Arguments:
        return back_arguments(b, back) | mlp_arguments(b, mlp, dtype)

    contract = gqa.DECODE_LAYER if attention.axes.token.size == 1 else gqa.PREFILL_LAYER
    return _through_attention(contract, front, attention, mask, back.out, rest)


def attention_front(front: Front, attention: Attention, mask: Mask | None, out: Node) -> Fusion:
    return _through_attention(
        gqa.ATTENTION_FRONT, front, attention, mask, out, lambda _: Arguments()
    )


def qkv_rope_cache(front: Front, attention: Attention) -> Fusion | None:
    query, like = attention.query.node, nodes.value(attention.out.node)
    if (
        front.keys.writer is None
        or front.gate is not None
        or front.query_scale != 1
        or nodes.shape(query) != nodes.shape(attention.out.node)
    ):
        return None
    return Fusion(
        gqa.QKV_ROPE_CACHE,
        query,
        [front.norm.x.node],
        _front_operands(front, like.dtype),
        lambda b: _front_arguments(b, front, attention.axes, like),
        heads_first(query, attention.axes),
        [front.keys, front.values],
    )


def paged_attention(
    attention: Attention, keys: Element, values: Element, mask: Mask | None
) -> Fusion:
    axes, out = attention.axes, attention.out.node
    like = nodes.value(out)
    check_dtypes(like.dtype, keys.node, values.node)

    def arguments(b: Builder) -> Arguments:
        order = [axes.batch, axes.position, axes.kv_head, axes.d]
        shape = [token_count(axes.rows), axes.kv_head.size * axes.group.size, axes.d.size]
        by_head = [*axes.rows, axes.kv_head, axes.group, axes.d]
        return attention_arguments(b, attention, mask, like.device) | Arguments(
            query=b.tokens(attention.query, by_head, shape, like.dtype),
            key_cache=b.view(keys, order),
            value_cache=b.view(values, order),
            scale=attention.scale,
        )

    operands = [keys.node, values.node, *([mask.element.node] if mask else [])]
    finish = heads_first(out, axes)
    return Fusion(gqa.PAGED_ATTENTION, out, [attention.query.node], operands, arguments, finish)


def output_mlp(back: Back, mlp: Mlp) -> Fusion:
    dtype = nodes.value(back.out).dtype
    check_back(back, mlp, dtype)
    return Fusion(
        gqa.OUTPUT_MLP,
        back.out,
        [back.hidden.node, back.o.x.node],
        [],
        lambda b: output_arguments(b, back) | mlp_arguments(b, mlp, dtype),
        shaped_like(back.out),
    )


def attention_block(
    front: Front, attention: Attention, mask: Mask | None, o: Linear, out: Node
) -> Fusion:
    dtype = nodes.value(attention.out.node).dtype
    check_dtypes(dtype, *float_weights(o))

    def rest(b: Builder) -> Arguments:
        return Arguments(o=weight(b, o, dtype), residual=False)

    return _through_attention(gqa.ATTENTION_BLOCK, front, attention, mask, out, rest)


def mlp_block(block: Block, mlp: Mlp) -> Fusion:
    _check_mlp(mlp, block.dtype)
    return Fusion(
        gqa.MLP_BLOCK,
        block.out,
        [block.norm.x.node, mlp.x.node],  # the norm's result may feed another block too
        [],
        lambda b: block_arguments(b, block) | mlp_arguments(b, mlp, block.dtype),
        shaped_like(block.out),
    )


def lm_head(head: Head) -> Fusion:
    dtype = nodes.value(head.out).dtype
    check_dtypes(dtype, *float_weights(head.projection))

    def arguments(b: Builder) -> Arguments:
        return Arguments(
            head=weight(b, head.projection, dtype),
            hidden=token_matrix(b, head.norm.x, head.rows, head.projection.depth, dtype),
            final_norm=b.parameter(head.norm.weight, dtype),
            final_norm_bias=optional(b, head.norm.bias, dtype),
            eps=head.norm.eps,
            zero_centered=head.norm.zero_centered,
        )

    return Fusion(gqa.LM_HEAD, head.out, [head.norm.x.node], [], arguments, shaped_like(head.out))
