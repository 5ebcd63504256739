"""The ops that stand for a block between hyper-connections, and their arguments."""

from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from ...._ops.families import deepseek_v4, gqa
from ...._runtime import unpaged
from ...graph import nodes
from ...graph.builder import Builder, aten
from ...graph.indices import Axis
from ...patterns.cache import CacheWrite
from ...patterns.feed_forward import Mixture
from ...patterns.primitives import Linear, Rows
from ...patterns.rope import Rope
from ..arguments import (
    Named,
    attention_arguments,
    check_dtypes,
    float_weights,
    model_or_fp32,
    pages,
    projection_arguments,
    rope_table,
    shaped_like,
    slots,
    token_count,
)
from ..gqa.fusions import Fusion
from ..moe import mixture_arguments, mixture_operands
from . import counting
from .compressor import Pool
from .connections import Connection, Read
from .windowed import Windowed

_PREFIXES = ("", "index_")


def _read_arguments(b: Builder, read: Read, rows: list[Axis], dtype: torch.dtype) -> Named:
    shape = token_count(rows), read.stream.size, read.width.size
    return {
        "streams": b.tokens(read.streams, [*rows, read.stream, read.width], shape, dtype),
        "mix_weight": model_or_fp32(b, read.mix.projection.weight, dtype),
        "mix_base": model_or_fp32(b, read.mix.base, dtype),
        "mix_scale": model_or_fp32(b, read.mix.scale, dtype),
        "block_norm": model_or_fp32(b, read.norm.weight, dtype),
        "eps": read.norm.eps,
        "mix_eps": read.mix_eps,
    }


def _connection_arguments(b: Builder, around: Connection) -> Named:
    named = _read_arguments(b, around.read, around.rows, nodes.value(around.out).dtype)
    return named | {"sinkhorn_steps": around.sinkhorn_steps}


def hyper_head(out: Node, rows: list[Axis], read: Read) -> Fusion:
    arguments = partial(_read_arguments, read=read, rows=rows, dtype=nodes.value(out).dtype)
    return Fusion(deepseek_v4.HYPER_HEAD, out, [read.streams.node], [], arguments, shaped_like(out))


def plain_head(out: Node, rows: list[Axis], head: Linear) -> Fusion:
    """An LM head whose input `hyper_head` has normalised."""
    hidden, dtype = out.all_input_nodes[0], nodes.value(out).dtype
    check_dtypes(dtype, hidden, *float_weights(head))

    def arguments(b: Builder) -> Named:
        matrix = b.reshape(hidden, [token_count(rows), head.depth.size])
        return projection_arguments(b, dtype, head=head) | {"hidden": matrix}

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


def _weights(found: Windowed) -> dict[str, Rows]:
    """Those that must have the model's dtype."""
    named = {
        "q_down_weight": found.queries.down.weight,
        "q_up_weight": found.queries.up.weight,
        "kv_down_weight": found.keys.down.weight,
        "o_down_weight": found.o_down,
        "o_up_weight": found.o_up,
    }
    for prefix, pool in zip(_PREFIXES, found.pools, strict=False):
        named[f"{prefix}pool_kv_weight"] = pool.values.weight
        named[f"{prefix}pool_gate_weight"] = pool.gates.weight
    return named | ({"index_q_weight": found.indexer.query.weight} if found.indexer else {})


def _small_parameters(found: Windowed) -> dict[str, Rows]:
    named = {
        "q_down_norm": found.queries.norm.weight,
        "kv_norm": found.keys.norm.weight,
        "sinks": found.sinks,
    }
    for prefix, pool in zip(_PREFIXES, found.pools, strict=False):
        named |= {f"{prefix}pool_offsets": pool.offsets, f"{prefix}pool_norm": pool.norm.weight}
    return named | ({"index_head_weight": found.indexer.weights.weight} if found.indexer else {})


def _window(b: Builder, found: Windowed) -> Node | int:
    size = b.size(found.span or found.attention.axes.position.size)
    if isinstance(size, Node):
        # The op takes a plain int, and a symbolic one would be fixed by a guard.
        size = b.call(abs, size)
        size.meta["val"] = size.meta["val"].node.hint
    return size


def _running(b: Builder, pool: Pool) -> Node:
    return b.view(pool.counts.element, pool.counts.axes)


def zeros(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=device)


def _pool_caches(b: Builder, pool: Pool, like: Tensor) -> tuple[Node, Node]:
    """The state and the entries, with a page for each sequence."""
    (adder, state), (writer, entries) = ((w.writer, w.target) for w in (pool.state, pool.entries))
    assert adder and state and writer
    if nodes.storage(adder) != nodes.storage(state):  # the graph did not write in place
        state = b.call(aten.clone.default, state)
    if entries is None:
        shape = [b.size(axis.size) for axis in pool.axes]
        entries = b.call(zeros, shape, like.dtype, like.device)
    b.replaced |= {adder: state, writer: entries}
    return state, entries


def _pool_arguments(b: Builder, found: Windowed, like: Tensor) -> Named:
    main, axes = found.pools[0], found.attention.axes
    (group, rate, overlap), running = main.grouping, _running(b, main)
    table = b.shared(unpaged.block_table, b.size(axes.batch.size), like.device)
    counts = b.shared(counting.counts, running)
    lengths = b.shared(counting.state_lengths, running, rate, overlap)
    named: Named = {
        "counts": counts,
        "state_lengths": lengths,
        "entry_table": table,
        "state_table": table,
        "top_k": found.indexer.top_k if found.indexer else 0,
    }
    last = b.shared(counting.last_groups, running, rate, b.size(group.size))
    for name, tables in (("entry_cos", main.rope.cos), ("entry_sin", main.rope.sin)):
        by_group = rope_table(b, tables, main.rope, axes._replace(token=group))
        named[name] = b.call(aten.index_select.default, by_group, 0, last)
    for prefix, pool in zip(_PREFIXES, found.pools, strict=False):
        state, entries = _pool_caches(b, pool, like)
        named |= {f"{prefix}state_cache": state, f"{prefix}entry_cache": entries}
        if like.is_cpu:  # on a device a check would wait for it, and no index is checked
            size, is_cached = b.size(pool.axes[1].size), pool.entries.target is not None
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
    kept = [cache, *(write for pool in found.pools for write in (pool.state, pool.entries))]
    check_dtypes(like.dtype, *(rows.node for rows in _weights(found).values()))
    check_dtypes(like.dtype, *(write.writer for write in kept if write.target))
    check_dtypes(like.dtype, cache.target if cache.start != 0 else None)

    def arguments(b: Builder) -> Named:
        return {
            **_connection_arguments(b, around),
            **{name: b.parameter(rows, like.dtype) for name, rows in _weights(found).items()},
            **{
                n: model_or_fp32(b, rows, like.dtype)
                for n, rows in _small_parameters(found).items()
            },
            **attention_arguments(b, attention, attention.mask, like.device),
            **(_pool_arguments(b, found, like) if found.pools else {}),
            "cos": rope_table(b, rope.cos, rope, axes),
            "sin": rope_table(b, rope.sin, rope, axes),
            "latent_cache": b.call(aten.select.int, pages(b, cache, axes, like), 2, 0),
            "slots": slots(b, cache, axes, like.device),
            "window": _window(b, found),
            "scale": attention.scale,
        }

    def finish(b: Builder, launch: Node) -> Node:
        # The graph may keep the new keys elsewhere too, and so they are read back.
        named = nodes.arguments(launch)
        rows = b.call(rows_at, named["latent_cache"], named["slots"])
        b.replaced[new.node] = shaped_like(new.node)(b, rows)
        for pool in found.pools:
            if pool.entries.target is None:
                fresh = pool.entries.new.node
                b.replaced[fresh] = shaped_like(fresh)(b, b.replaced[fresh])
        return shaped_like(around.out)(b, launch)

    def closed(b: Builder, pool: Pool) -> Node:
        size = b.size(pool.axes[1].size)
        return b.call(counting.closed_entries, _running(b, pool), pool.grouping.rate, size)

    operands = [attention.mask.element.node, *_tables(rope)]
    operands += filter(None, (cache.positions, *(write.target for write in kept)))
    for pool in found.pools[:1]:
        operands += [pool.counts.element.node, *_tables(pool.rope)]
    return Fusion(
        deepseek_v4.HYPER_ATTENTION,
        around.out,
        [around.read.streams.node],
        operands,
        arguments,
        finish,
        [CacheWrite(new, new.node), *kept],
        {p.entries.writer: partial(closed, pool=p) for p in found.pools if p.entries.writer},
    )
