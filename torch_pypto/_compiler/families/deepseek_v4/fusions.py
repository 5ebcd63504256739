"""The ops that stand for a block between hyper-connections, and their arguments."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...._ops import operands
from ...._ops.families import deepseek_v4, gqa
from ...._runtime import unpaged
from ...graph import nodes
from ...graph.builder import Builder, aten
from ...graph.elements import Element
from ...graph.indices import Axis
from ...passes.region import Fusion
from ...patterns.cache import CacheWrite
from ...patterns.feed_forward import Mixture, Mlp
from ...patterns.primitives import Linear, need
from ...patterns.rope import Rope
from ..arguments import (
    Arguments,
    attention_arguments,
    check_dtypes,
    float_weight,
    float_weights,
    mlp_arguments,
    model_or_fp32,
    pages,
    plain_weight,
    rope_table,
    shaped_like,
    slots,
    token_count,
    token_matrix,
    weight,
)
from ..moe import mixture_arguments, mixture_operands
from . import counting
from .compressor import Compressor
from .connections import Connection, Read
from .windowed import Windowed


def _read_arguments(b: Builder, read: Read, rows: list[Axis], dtype: torch.dtype) -> Arguments:
    shape = token_count(rows), read.stream.size, read.width.size
    return Arguments(
        streams=b.tokens(read.streams, [*rows, read.stream, read.width], shape, dtype),
        mix=float_weight(b, read.mix.projection, dtype),
        mix_base=model_or_fp32(b, read.mix.base, dtype),
        mix_scale=model_or_fp32(b, read.mix.scale, dtype),
        block_norm=model_or_fp32(b, read.norm.weight, dtype),
        eps=read.norm.eps,
        mix_eps=read.mix_eps,
    )


def _connection_arguments(b: Builder, around: Connection) -> Arguments:
    named = _read_arguments(b, around.read, around.rows, nodes.value(around.out).dtype)
    return named | Arguments(sinkhorn_steps=around.sinkhorn_steps)


def hyper_head(out: Node, rows: list[Axis], read: Read) -> Fusion:
    arguments = partial(_read_arguments, read=read, rows=rows, dtype=nodes.value(out).dtype)
    return Fusion(deepseek_v4.HYPER_HEAD, out, [read.streams.node], [], arguments, shaped_like(out))


def plain_head(out: Node, rows: list[Axis], head: Linear) -> Fusion:
    """An LM head whose input `hyper_head` has normalised."""
    hidden, dtype = out.all_input_nodes[0], nodes.value(out).dtype
    check_dtypes(dtype, hidden, *float_weights(head))

    def arguments(b: Builder) -> Arguments:
        matrix = b.reshape(hidden, [token_count(rows), head.depth.size])
        return Arguments(head=weight(b, head, dtype), hidden=matrix)

    return Fusion(gqa.LM_HEAD, out, [hidden], [], arguments, shaped_like(out))


def hyper_moe(around: Connection, mixture: Mixture) -> Fusion:
    dtype = nodes.value(around.out).dtype
    return Fusion(
        deepseek_v4.HYPER_MOE,
        around.out,
        [around.read.streams.node],
        mixture_operands(mixture, dtype),
        lambda b: (
            _connection_arguments(b, around) | mixture_arguments(b, mixture, around.rows, dtype)
        ),
        shaped_like(around.out),
    )


def hyper_block(around: Connection, block: Mixture | Mlp, out: Node) -> Fusion:
    """`out` is this rank's part of the block's result."""
    dtype = nodes.value(around.out).dtype
    if isinstance(block, Mixture):
        contract, inputs = deepseek_v4.HYPER_MOE_BLOCK, mixture_operands(block, dtype)
    else:
        contract, inputs = deepseek_v4.HYPER_MLP_BLOCK, []
        check_dtypes(dtype, *float_weights(*block.projections))
        has_bias = any(each.weight.bias for each in block.projections)
        need(not has_bias, "the shared expert has a bias", block.x)

    def arguments(b: Builder) -> Arguments:
        named = _connection_arguments(b, around)
        if isinstance(block, Mixture):
            return named | mixture_arguments(b, block, around.rows, dtype)
        return named | mlp_arguments(b, block, dtype) | Arguments(swiglu_limit=block.limit)

    streams = [around.read.streams.node]
    return Fusion(contract, out, streams, inputs, arguments, shaped_like(out), shared=block.x.node)


def hyper_write(around: Connection, branch: Element, x: Node) -> Fusion:
    """`branch` is the block's result, and `x` its input."""
    out, rows, read, _ = around

    def arguments(b: Builder) -> Arguments:
        hidden = token_matrix(b, branch, rows, read.width, nodes.value(out).dtype)
        named = _connection_arguments(b, around) | Arguments(hidden=hidden)
        del named.block_norm  # which only the block itself applies
        return named

    inputs = [read.streams.node, branch.node]
    return Fusion(deepseek_v4.HYPER_WRITE, out, inputs, [], arguments, shaped_like(out), shared=x)


def _matrices(found: Windowed) -> list[Node]:
    """The weights that must have the model's dtype."""
    projections = [found.queries.down, found.queries.up, found.keys.down, found.o_up]
    projections += [x for each in found.compressors for x in (each.values, each.gates)]
    projections += [found.indexer.query] if found.indexer else []
    return [found.o_down.node, *float_weights(*projections)]


def _window(b: Builder, found: Windowed) -> Any:
    """A number, or the node that gives it."""
    size = b.size(found.span or found.attention.axes.position.size)
    if isinstance(size, Node):
        # The op takes a plain int, and a symbolic one would be fixed by a guard.
        size = b.call(abs, size)
        size.meta["val"] = size.meta["val"].node.hint
    return size


def _running(b: Builder, compressor: Compressor) -> Node:
    return b.view(compressor.counts.element, compressor.counts.axes)


def zeros(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _caches(b: Builder, compressor: Compressor, like: Tensor) -> tuple[Node, Node]:
    """The state and the entries, with a page for each sequence."""
    (adder, state), (writer, entries) = (
        (w.writer, w.target) for w in (compressor.state, compressor.entries)
    )
    assert adder and state and writer
    if nodes.storage(adder) != nodes.storage(state):  # the graph did not write in place
        state = b.call(aten.clone.default, state)
    if entries is None:
        shape = [b.size(axis.size) for axis in compressor.axes]
        entries = b.call(zeros, shape, like.dtype, like.device)
    b.replaced |= {adder: state, writer: entries}
    return state, entries


def _compressor_arguments(b: Builder, found: Windowed, like: Tensor) -> Arguments:
    main, axes = found.compressors[0], found.attention.axes
    (group, rate, overlap), running = main.grouping, _running(b, main)
    table = b.shared(unpaged.block_table, b.size(axes.batch.size), like.device)
    counts = b.shared(counting.counts, running)
    lengths = b.shared(counting.state_lengths, running, rate, overlap)
    named = Arguments(
        counts=counts,
        state_lengths=lengths,
        entry_table=table,
        state_table=table,
    )
    last = b.shared(counting.last_groups, running, rate, b.size(group.size))
    by_group = axes._replace(token=group)
    named.entry_cos, named.entry_sin = (
        b.call(aten.index_select.default, rope_table(b, tables, main.rope, by_group), 0, last)
        for tables in (main.rope.cos, main.rope.sin)
    )
    if indexer := found.indexer:
        named |= Arguments(
            index_q=weight(b, indexer.query, like.dtype),
            index_head=float_weight(b, indexer.weights, like.dtype),
            top_k=indexer.top_k,
        )
    for compressor in found.compressors:
        state, entries = _caches(b, compressor, like)
        kv, gate = (weight(b, x, like.dtype) for x in (compressor.values, compressor.gates))
        offsets, norm = (
            model_or_fp32(b, x, like.dtype) for x in (compressor.offsets, compressor.norm.weight)
        )
        own = operands.Compressor(kv, gate, offsets, norm, state, entries)
        named |= own.operands(of_indexer=compressor is not main)
        if like.is_cpu:  # on a device a check would wait for it, and no index is checked
            size, is_cached = b.size(compressor.axes[1].size), compressor.entries.target is not None
            b.shared(counting.check_counts, running, rate, size, is_cached)
            b.call(counting.check_state, state, lengths, counts)
    for twins in found.twins if like.is_cpu else ():
        b.shared(counting.check_twins, *twins)
    return named


def rows_at(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.flatten(0, 1).index_select(0, slots)


def _tables(rope: Rope) -> list[Node]:
    return [table.element.node for table in (*rope.cos, *rope.sin)]


def hyper_attention(around: Connection, found: Windowed) -> Fusion:
    like, attention, cache = nodes.value(around.out), found.attention, found.cache
    axes, rope, new = attention.axes, found.keys.rope, found.keys.out
    assert attention.mask is not None
    kept = [
        cache,
        *(
            write
            for compressor in found.compressors
            for write in (compressor.state, compressor.entries)
        ),
    ]
    check_dtypes(like.dtype, *_matrices(found))
    check_dtypes(like.dtype, *(write.writer for write in kept if write.target))
    check_dtypes(like.dtype, cache.target if cache.start != 0 else None)

    def arguments(b: Builder) -> Arguments:
        dtype, queries = like.dtype, found.queries
        named = _connection_arguments(b, around)
        named |= attention_arguments(b, attention, attention.mask, like.device)
        if found.compressors:
            named |= _compressor_arguments(b, found, like)
        return named | Arguments(
            q_down=weight(b, queries.down, dtype),
            q_down_norm=model_or_fp32(b, queries.norm.weight, dtype),
            q_up=weight(b, queries.up, dtype),
            kv_down=weight(b, found.keys.down, dtype),
            kv_norm=model_or_fp32(b, found.keys.norm.weight, dtype),
            sinks=model_or_fp32(b, found.sinks, dtype),
            o_down=plain_weight(b, found.o_down, dtype),
            o_up=weight(b, found.o_up, dtype),
            cos=rope_table(b, rope.cos, rope, axes),
            sin=rope_table(b, rope.sin, rope, axes),
            latent_cache=b.call(aten.select.int, pages(b, cache, axes, like), 2, 0),
            slots=slots(b, cache, axes, like.device),
            window=_window(b, found),
            scale=attention.scale,
        )

    def finish(b: Builder, launch: Node) -> Node:
        # The graph may keep the new keys elsewhere too, and so they are read back.
        named = nodes.arguments(launch)
        rows = b.call(rows_at, named["latent_cache"], named["slots"])
        b.replaced[new.node] = shaped_like(new.node)(b, rows)
        for compressor in found.compressors:
            if compressor.entries.target is None:
                fresh = compressor.entries.new.node
                b.replaced[fresh] = shaped_like(fresh)(b, b.replaced[fresh])
        return shaped_like(around.out)(b, launch)

    def closed(b: Builder, compressor: Compressor) -> Node:
        size = b.size(compressor.axes[1].size)
        return b.call(
            counting.closed_entries, _running(b, compressor), compressor.grouping.rate, size
        )

    inputs = [attention.mask.element.node, *_tables(rope)]
    inputs += filter(None, (cache.positions, *(write.target for write in kept)))
    for compressor in found.compressors[:1]:
        inputs += [compressor.counts.element.node, *_tables(compressor.rope)]
    return Fusion(
        deepseek_v4.HYPER_ATTENTION,
        around.out,
        [around.read.streams.node],
        inputs,
        arguments,
        finish,
        [CacheWrite(new, new.node), *kept],
        {
            p.entries.writer: partial(closed, compressor=p)
            for p in found.compressors
            if p.entries.writer
        },
    )
