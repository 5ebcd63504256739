"""Composes primitives into the stages of a layer."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import Axis, Index, flatten, unflatten
from .attention import Attention
from .cache import CacheWrite, cache_write
from .choices import summed
from .feed_forward import Mixture, Mlp, mixture, mlp
from .primitives import (
    Linear,
    Norm,
    biased_rms_norm,
    both_orders,
    linear,
    mismatch,
    rms_norm,
    without_adapter,
)
from .rope import Rope, rotations


class Heads(NamedTuple):
    projection: Linear
    norm: Norm | None
    rope: Rope


@dataclass(frozen=True)
class Front:
    """RMSNorm, Q, K and V, QK-norm, RoPE and the cache write."""

    norm: Norm
    q: Heads
    k: Heads
    v: Linear
    keys: CacheWrite
    values: CacheWrite
    query_scale: float  # a factor on the queries, which attention's scale can take


@dataclass(frozen=True)
class Back:
    """The output projection, RMSNorm and the MLP or the experts, with both residuals."""

    out: Node
    rows: list[Axis]
    width: Axis
    hidden: Element
    o: Linear
    norm: Norm
    block: Mlp | Mixture


@dataclass(frozen=True)
class Block:
    """RMSNorm over `depth`, and then an MLP or experts, whose result is `out`. No residual."""

    out: Node
    rows: list[Axis]
    depth: Axis
    norm: Norm
    dtype: torch.dtype


@dataclass(frozen=True)
class Head:
    """The final RMSNorm and the LM head."""

    out: Node
    rows: list[Axis]
    norm: Norm
    projection: Linear


def _head_input(
    tracer: Tracer, x: Element, head: Index, count: int, d: Axis, place: Index
) -> tuple[Linear, Norm | None] | None:
    norm = rms_norm(tracer, x, d, place)
    feature = head * d.size + (d.at if norm else place)
    projection = linear(tracer, norm.x if norm else x, feature, count * d.size)
    return projection and (projection, norm)


def _rotated_heads(
    tracer: Tracer, e: Element, head: Index, count: int, d: Axis, what: str
) -> Heads:
    culprit, detail = tracer.source(e), f"the {what} do not come from RoPE"
    for rope, *inputs in rotations(tracer, e, d):
        a, b = (
            _head_input(tracer, x, head, count, d, at)
            for x, at in zip(inputs, rope.places(), strict=True)
        )
        if a is not None and a == b:
            return Heads(*a, rope)
        culprit = inputs[0]
        detail = (
            f"what is rotated into the {what} is not RoPE's pairs of a projection or its RMSNorm"
        )
    raise mismatch(detail, culprit)


def front(tracer: Tracer, attention: Attention) -> Front:
    axes = attention.axes
    kv_heads, heads = axes.kv_head.size, axes.kv_head.size * axes.group.size
    keys, values = (cache_write(tracer, e, axes) for e in (attention.keys, attention.values))
    if len({(w.grows, w.start, w.positions, w.capacity, w.dim) for w in (keys, values)}) != 1:
        raise DeclinedError(Reason.CACHE, "keys and values are cached in different ways")
    query_scale, query = tracer.scaled(attention.query)
    q = _rotated_heads(tracer, query, axes.head, heads, axes.d, "queries")
    k = _rotated_heads(tracer, keys.new, axes.kv_head.at, kv_heads, axes.d, "keys")
    v = linear(
        tracer, values.new, axes.kv_head.at * axes.d.size + axes.d.at, kv_heads * axes.d.size
    )
    if v is None:
        raise mismatch("the values are not a projection by a weight", tracer.source(values.new))
    tables = [table.element for table in (*q.rope.cos, *q.rope.sin)]
    if q.rope != k.rope or any(table.depends_on(axes.kv_head, axes.group) for table in tables):
        raise mismatch("RoPE differs between heads, or between queries and keys", query)
    if q.norm and k.norm and q.norm.eps != k.norm.eps:
        raise mismatch("the norms of queries and keys differ in eps", q.norm.x)
    if not q.projection.x == k.projection.x == v.x or v.x.depends_on(axes.kv_head, axes.d):
        raise mismatch("queries, keys and values are projections of different inputs", v.x)
    norm = biased_rms_norm(tracer, v.x, v.depth)
    if norm is None:
        raise mismatch("attention's input is not a plain RMSNorm", v.x)
    return Front(norm, q, k, v, keys, values, query_scale)


def as_matrix(node: Node, rows: list[Axis] | None) -> tuple[Element, list[Axis], Axis] | None:
    """An element of `node` as a matrix with a row for each token."""
    if not (shape := nodes.shape(node)):
        return None
    rows = rows or [Axis(f"row{dim}", size) for dim, size in enumerate(shape[:-1])]
    axes = [*rows, Axis("width", shape[-1])]
    at = unflatten(
        flatten(tuple(axis.at for axis in axes), tuple(axis.size for axis in axes)), shape
    )
    if at is None or any(
        index.largest() + 1 - size != 0 for index, size in zip(at, shape, strict=True)
    ):
        return None
    return Element(node, at), rows, axes[-1]


def back(tracer: Tracer, node: Node, rows: list[Axis] | None = None) -> Back | None:
    """Reads the sum `node`. None if it is not a residual plus what looks like an MLP or experts.

    `rows` are the axes to describe its tokens by, where they must agree with an attention's.
    """
    if (result := as_matrix(node, rows)) is None:
        return None
    out, rows, width = result
    if without_adapter(tracer, out) != out:
        return None
    for residual, branch in both_orders(tracer.pair(out, "add")):
        is_routed = summed(tracer, residual, "slot") or tracer.op(residual) == "quantized_experts"
        if is_routed or linear(tracer, residual, width.at, width.size):
            continue  # this sum joins routed experts and a shared one
        if block := mlp(tracer, branch, width) or mixture(tracer, branch, rows, width):
            return _back(tracer, out, rows, width, residual, block)
    return None


def _back(
    tracer: Tracer,
    out: Element,
    rows: list[Axis],
    width: Axis,
    residual: Element,
    block: Mlp | Mixture,
) -> Back:
    norm = biased_rms_norm(tracer, block.x, block.depth)
    if norm is None:
        raise mismatch("the MLP's input is not a plain RMSNorm", block.x)
    if (
        block.depth.size != width.size
        or tracer.source(norm.x.replace(block.depth, width.at)) != residual
    ):
        raise mismatch("the MLP's residual is not the input of its norm", out)
    for hidden, branch in both_orders(tracer.pair(residual, "add")):
        if (o := linear(tracer, branch, width.at, width.size)) and not o.x.depends_on(width):
            return Back(out.node, rows, width, hidden, o, norm, block)
    raise mismatch("the MLP does not follow a residual plus an output projection", residual)


def with_adapter(tracer: Tracer, node: Node) -> Node:
    """Where the result of the projection `node` ends up with its adapter's, if it has one."""
    total = next(iter(node.users)) if len(node.users) == 1 else node
    result = as_matrix(total, None) if nodes.name(total) == "add" else None
    if result is None or without_adapter(tracer, result[0]) == result[0]:
        return node
    casts = [user for user in total.users if nodes.name(user) in ("to", "_to_copy")]
    return casts[0] if casts else total


def head(tracer: Tracer, node: Node) -> Head | None:
    if (result := as_matrix(node, None)) is None:
        return None
    out, rows, width = result
    projection = linear(tracer, out, width.at, width.size)
    norm = projection and biased_rms_norm(tracer, projection.x, projection.depth)
    return Head(node, rows, norm, projection) if projection and norm else None


def projects(tracer: Tracer, o: Linear, attention: Attention) -> bool:
    """Whether the input of `o`, described by the attention's rows, is all of its heads."""
    axes, value = attention.axes, attention.value
    attended = o.x.replace(o.depth, axes.head * value.size + value.at)
    return (
        o.depth.size == axes.kv_head.size * axes.group.size * value.size
        and tracer.source(attended) == attention.out
    )


def joins(tracer: Tracer, first: Front, attention: Attention, last: Back) -> bool:
    """Whether the three are one layer. `last` is described by the attention's rows."""
    return (
        projects(tracer, last.o, attention)
        and last.width.size == first.v.depth.size
        and tracer.source(first.norm.x.replace(first.v.depth, last.width.at)) == last.hidden
        and first.norm.eps == last.norm.eps
    )
