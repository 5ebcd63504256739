"""The ops of latent attention: what each covers, and its arguments."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from ...._ops.families import mla
from ...._runtime import unpaged
from ...graph import nodes
from ...graph.builder import Builder, aten
from ...graph.elements import Element
from ...graph.indices import Axis
from ...passes.region import Fusion
from ...patterns.attention import Axes, Mask
from ...patterns.cache import CacheWrite
from ...patterns.primitives import Linear
from ..arguments import (
    Arguments,
    attention_arguments,
    check_dtypes,
    float_weight,
    float_weights,
    heads_first,
    model_or_fp32,
    optional,
    pages,
    rope_table,
    shaped_like,
    slots,
    token_count,
    token_matrix,
    weight,
)
from .expansion import Expansion
from .indexer import Indexer
from .prolog import Prolog


def counted_slots(counts: Tensor, page_size: int) -> Tensor:
    """[sequences, n + 1] -> [sequences * n]: a real token goes to its count before it."""
    pages = torch.arange(len(counts), device=counts.device)[:, None] * page_size
    return (pages + counts[:, :-1]).where(counts.diff() > 0, -1).view(-1)


def counted_positions(counts: Tensor, offset: Tensor, context: int) -> Tensor:
    """[sequences, context]: where each of a sequence's real tokens stands, then -1."""
    ranks = torch.arange(context, device=counts.device).repeat(len(counts), 1)
    positions = torch.searchsorted(counts.contiguous(), ranks, right=True) - 1 + offset
    return positions.where((positions >= 0) & (positions < context), -1)


def _rows(b: Builder, write: CacheWrite, axes: Axes, d: Axis, like: Tensor) -> Node:
    one_head = axes._replace(kv_head=Axis("kv_head", 1), d=d)
    return b.call(aten.squeeze.dim, pages(b, write, one_head, like), 2)


def _prolog_arguments(b: Builder, prolog: Prolog, found: Expansion, like: Tensor) -> Arguments:
    axes, dtype, kv, q = found.attention.axes, like.dtype, prolog.kv_low, prolog.q_low
    named = Arguments(
        hidden=token_matrix(b, prolog.norm.x, axes.rows, kv.down.depth, dtype),
        attn_norm=b.parameter(prolog.norm.weight, dtype),
        attn_norm_bias=optional(b, prolog.norm.bias, dtype),
        q_up=weight(b, prolog.q_up, dtype),
        kv_down=weight(b, kv.down, dtype),
        kv_norm=model_or_fp32(b, kv.norm.weight, dtype),
        cos=rope_table(b, prolog.rope.cos, prolog.rope, axes),
        sin=rope_table(b, prolog.rope.sin, prolog.rope, axes),
        latent_cache=_rows(b, prolog.latents, axes, found.rank, like),
        rope_cache=_rows(b, prolog.rope_keys, axes, found.turned, like),
        slots=slots(b, prolog.latents, axes, like.device),
        heads=found.heads,
        eps=prolog.norm.eps,
        qk_eps=kv.norm.eps,
        deinterleave=prolog.deinterleave,
    )
    if q:
        named |= Arguments(q_down=weight(b, q.down, dtype))
        named.q_down_norm = model_or_fp32(b, q.norm.weight, dtype)
    return named


def _index_cache(b: Builder, write: CacheWrite, like: Tensor) -> Node:
    """The graph stores zeros for padding, where the op stores nothing."""
    assert write.writer is not None
    cursor, b.cursor, cache = b.cursor, write.writer, write.target
    if cache is None:
        cache = b.call(aten.clone.default, write.writer.all_input_nodes[0])
    else:
        b.call(
            aten.index_put_.default,
            cache,
            write.writer.args[1],
            b.shared(zero, like.dtype, like.device),
        )
    b.cursor, b.replaced[write.writer] = cursor, cache
    return cache


def zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)


def _indexer_arguments(b: Builder, indexer: Indexer, axes: Axes, like: Tensor) -> Arguments:
    dtype, key, lookup = like.dtype, indexer.key, indexer.selection.lookup
    context, counts = b.size(axes.position.size), indexer.counts
    hidden = b.view(indexer.selection.hidden, [*axes.rows, indexer.selection.candidate])
    mask = b.shared(unpaged.additive_mask, hidden, -torch.inf, 0.0)
    history, offset = b.view(lookup.counts, [axes.batch, lookup.step]), b.view(lookup.offset, [])
    return Arguments(
        index_q=weight(b, indexer.query, dtype),
        index_k=weight(b, key.projection, dtype),
        index_norm=b.parameter(key.weight, dtype),
        index_norm_bias=b.parameter(key.bias, dtype),
        index_eps=key.eps,
        index_head=float_weight(b, indexer.weights, dtype),
        index_cache=_index_cache(b, indexer.cache, like),
        index_slots=b.shared(counted_slots, b.view(counts.element, counts.axes), context),
        index_mask=mask,
        index_lengths=b.shared(unpaged.masked_lengths, mask),
        index_positions=b.shared(counted_positions, history, offset, context),
        top_k=indexer.selection.top_k,
    )


def _operands(prolog: Prolog, found: Expansion, dtype: torch.dtype) -> list[Node]:
    writes = prolog.latents, prolog.rope_keys
    downs = [low.down for low in (prolog.kv_low, prolog.q_low) if low]
    check_dtypes(dtype, found.up.weight.values.node, *float_weights(prolog.q_up, *downs))
    check_dtypes(dtype, *(w.writer for w in writes), *(w.target for w in writes if w.start != 0))
    tables = [table.element.node for table in (*prolog.rope.cos, *prolog.rope.sin)]
    return [*tables, *filter(None, (prolog.latents.positions, *(w.target for w in writes)))]


def _index_operands(indexer: Indexer, dtype: torch.dtype) -> list[Node]:
    found, write = indexer.selection, indexer.cache
    check_dtypes(dtype, write.writer, *float_weights(indexer.query, indexer.key.projection))
    elements = found.hidden, found.lookup.counts, found.lookup.offset, indexer.counts.element
    return [*(e.node for e in elements), *filter(None, [write.target])]


def mla_front(found: Expansion, prolog: Prolog, seen: Indexer | Mask | None) -> Fusion:
    attention, out, axes = found.attention, found.attention.out.node, found.attention.axes
    like, indexer = nodes.value(out), seen if isinstance(seen, Indexer) else None
    mask = seen if isinstance(seen, Mask) else None
    operands, writes = _operands(prolog, found, like.dtype), [prolog.latents, prolog.rope_keys]
    operands += [mask.element.node] if mask else []
    if indexer:
        operands += _index_operands(indexer, like.dtype)
        writes.append(indexer.cache)

    def arguments(b: Builder) -> Arguments:
        return (
            _prolog_arguments(b, prolog, found, like)
            | (_indexer_arguments(b, indexer, axes, like) if indexer else Arguments())
            | attention_arguments(b, attention, mask, like.device)
            | Arguments(kv_up=float_weight(b, found.up, like.dtype))
            | Arguments(scale=attention.scale * prolog.query_scale)
        )

    finish = heads_first(out, axes)
    return Fusion(mla.MLA_FRONT, out, [prolog.norm.x.node], operands, arguments, finish, writes)


def mla_block(front: Fusion, o: Linear, out: Node) -> Fusion:
    dtype = nodes.value(front.out).dtype
    check_dtypes(dtype, *float_weights(o))

    def arguments(b: Builder) -> Arguments:
        return front.arguments(b) | Arguments(o=weight(b, o, dtype), residual=False)

    return replace(
        front, contract=mla.MLA_BLOCK, out=out, arguments=arguments, finish=shaped_like(out)
    )


def latent_attention(
    found: Expansion, latents: Element, rope_keys: Element, mask: Mask | None
) -> Fusion:
    attention, out, axes = found.attention, found.attention.out.node, found.attention.axes
    like = nodes.value(out)
    check_dtypes(like.dtype, found.up.weight.values.node, latents.node, rope_keys.node)

    def arguments(b: Builder) -> Arguments:
        shape = [token_count(axes.rows), found.heads, axes.d.size]
        by_head = [*axes.rows, axes.kv_head, axes.d]
        return attention_arguments(b, attention, mask, like.device) | Arguments(
            query=b.tokens(attention.query, by_head, shape, like.dtype),
            kv_up=float_weight(b, found.up, like.dtype),
            latent_cache=b.view(latents, [axes.batch, axes.position, found.rank]),
            rope_cache=b.view(rope_keys, [axes.batch, axes.position, found.turned]),
            scale=attention.scale,
        )

    operands = [latents.node, rope_keys.node, *([mask.element.node] if mask else [])]
    query, finish = attention.query.node, heads_first(out, axes)
    return Fusion(mla.LATENT_ATTENTION, out, [query], operands, arguments, finish)
