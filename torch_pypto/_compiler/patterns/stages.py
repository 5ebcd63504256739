"""Composes primitives into the stages of a layer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import Axis, Index, flatten, unflatten
from .attention import Attention, behind_moves, is_attention
from .cache import CacheWrite, cache_write
from .choices import summed
from .feed_forward import Mixture, Mlp, gated_by_token, mixture, mlp
from .primitives import (
    Linear,
    Norm,
    any_rms_norm,
    biased_rms_norm,
    both_orders,
    linear,
    mismatch,
    under_sigmoid,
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
    gate: Element | None  # the logits of an output gate, which lie beside the queries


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
    norm = any_rms_norm(tracer, x, d, place)
    feature = head * d.size + (d.at if norm else place)
    projection = linear(tracer, norm.x if norm else x, feature, count * d.size)
    return projection and (projection, norm)


def _rotations(
    tracer: Tracer, e: Element, d: Axis
) -> Iterator[tuple[Rope, list[tuple[Element, Index]]]]:
    """Of all of a head or of its start, with each input and the place that it must come from."""
    e, rest = tracer.source(e), 0
    if tracer.op(e) == "cat":
        rest = nodes.shape(nodes.arguments(e.node)["tensors"][-1])[-1]
    is_partial = isinstance(rest, int) and 0 < rest < d.size
    for size in (d.size, d.size - rest) if is_partial else (d.size,):
        turned, plain = Axis(d.name, size), Axis("plain", d.size - size).at + size
        for rope, *inputs in rotations(tracer, e.replace(d, turned.at), turned):
            passed = [(e.replace(d, plain), plain)] if turned != d else []
            yield rope, [*zip(inputs, rope.places(), strict=True), *passed]


def _rotated_heads(
    tracer: Tracer, e: Element, head: Index, count: int, d: Axis, what: str
) -> Heads:
    culprit, detail = tracer.source(e), f"the {what} do not come from RoPE"
    for rope, inputs in _rotations(tracer, e, d):
        first, *others = (_head_input(tracer, x, head, count, d, at) for x, at in inputs)
        if first is not None and all(other == first for other in others):
            return Heads(*first, rope)
        culprit = inputs[0][0]
        detail = (
            f"what is rotated into the {what} is not RoPE's pairs of a projection or its RMSNorm"
        )
    raise mismatch(detail, culprit)


def front(tracer: Tracer, attention: Attention, gate: Element | None = None) -> Front:
    """`gate` is the attention's `output_gate`. It is left out if it has a projection of its own."""
    axes = attention.axes
    kv_heads, heads = axes.kv_head.size, axes.kv_head.size * axes.group.size
    keys, values = (cache_write(tracer, e, axes) for e in (attention.keys, attention.values))
    if len({(w.grows, w.start, w.positions, w.capacity, w.dim) for w in (keys, values)}) != 1:
        raise DeclinedError(Reason.CACHE, "keys and values are cached in different ways")
    query_scale, query = tracer.scaled(attention.query)
    beside = (axes.head * 2 + 1) * axes.d.size + axes.d.at
    gates = gate and linear(tracer, gate, beside, 2 * heads * axes.d.size)
    parts = 2 if gates else 1
    q = _rotated_heads(tracer, query, axes.head * parts, heads * parts, axes.d, "queries")
    if gates and gates != q.projection:
        raise mismatch("the queries and their gates are not of one projection", query)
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
    if any(each and each.zero_centered != norm.zero_centered for each in (q.norm, k.norm)):
        raise mismatch("only some of attention's RMSNorms add one to their weights", v.x)
    return Front(norm, q, k, v, keys, values, query_scale, gate if gates else None)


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
        _, ungated = gated_by_token(tracer, residual, width) or (None, residual)
        if is_routed or linear(tracer, ungated, width.at, width.size):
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


def attention_behind(x: Node) -> Node | None:
    """A guess at the attention of which `x` is the result, perhaps under a gate."""
    x = behind_moves(x)
    sides = map(behind_moves, x.all_input_nodes) if nodes.name(x) == "mul" else [x]
    return next(filter(is_attention, sides), None)


def _attended(tracer: Tracer, o: Linear, attention: Attention) -> Element | None:
    """The input of `o` by heads, if it is as wide as they are."""
    axes, value = attention.axes, attention.value
    if o.depth.size != axes.kv_head.size * axes.group.size * value.size:
        return None
    return tracer.source(o.x.replace(o.depth, axes.head * value.size + value.at))


def output_gate(tracer: Tracer, o: Linear, attention: Attention) -> Element | None:
    """The logits, if the input of `o` is all of the attention's heads times their sigmoid."""
    attended = _attended(tracer, o, attention)
    gated = under_sigmoid(tracer, attended) if attended else []
    return next((logit for logit, x in gated if x == attention.out), None)


def projects(tracer: Tracer, o: Linear, attention: Attention, gate: Element | None = None) -> bool:
    """Whether the input of `o`, described by the attention's rows, is all of its heads."""
    if gate is not None:
        return output_gate(tracer, o, attention) == gate
    return _attended(tracer, o, attention) == attention.out


def output_projection(tracer: Tracer, node: Node, rows: list[Axis]) -> Linear | None:
    if (result := as_matrix(node, rows)) is None:
        return None
    out, _, width = result
    o = linear(tracer, out, width.at, width.size)
    return o if o and not o.x.depends_on(width) else None


def whole_input(o: Linear, rows: list[Axis]) -> Node:
    """The node that holds the input of `o` and no more, in order."""
    axes, own = [*rows, o.depth], nodes.shape(o.x.node)
    sizes = tuple(axis.size for axis in axes)
    in_order = flatten(o.x.at, own) == flatten(tuple(axis.at for axis in axes), sizes)
    if not in_order or math.prod(own) - math.prod(sizes) != 0:
        raise mismatch("the output projection's input is not laid out by tokens", o.x)
    return o.x.node


def continues(tracer: Tracer, norm: Norm, depth: Axis, last: Back) -> bool:
    """Whether `last` adds to the input of `norm`, over `depth`, and has a norm of its kind."""
    return (
        last.width.size == depth.size
        and tracer.source(norm.x.replace(depth, last.width.at)) == last.hidden
        and (norm.eps, norm.zero_centered) == (last.norm.eps, last.norm.zero_centered)
    )


def joins(tracer: Tracer, first: Front, attention: Attention, last: Back) -> bool:
    """Whether the three are one layer. `last` is described by the attention's rows."""
    is_projected = projects(tracer, last.o, attention, first.gate)
    return is_projected and continues(tracer, first.norm, first.v.depth, last)
