"""Recognises what leads from a layer's input to latent attention's queries and caches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from ...._runtime.errors import DeclinedError, Reason
from ...graph.elements import Element, Tracer
from ...graph.indices import Axis, Index
from ...patterns.cache import CacheWrite, cache_write
from ...patterns.primitives import Linear, Norm, biased_rms_norm, linear, mismatch, rms_norm
from ...patterns.rope import Rope, rotations
from .expansion import Expansion

T = TypeVar("T")


class Turn(NamedTuple, Generic[T]):
    """RoPE into halves, of `source`, whose pairs are halves too or else `neighbours`."""

    rope: Rope
    source: T
    neighbours: bool


class LowRank(NamedTuple):
    down: Linear
    norm: Norm


@dataclass(frozen=True)
class Prolog:
    norm: Norm
    q_low: LowRank | None
    q_up: Linear
    kv_low: LowRank
    rope: Rope
    deinterleave: bool
    latents: CacheWrite
    rope_keys: CacheWrite
    query_scale: float


def turn(
    tracer: Tracer, e: Element, axis: Axis, read: Callable[[Element, Index], T | None], what: str
) -> Turn[T]:
    """`read` says what an input of the rotation is, given its place along `axis`."""
    for rope, a, b in rotations(tracer, e, axis):
        for neighbours in () if rope.interleaved else (False, True):
            first, second = rope._replace(interleaved=neighbours).places()
            if (source := read(a, first)) is not None and source == read(b, second):
                return Turn(rope, source, neighbours)
    raise mismatch(
        f"{what} do not come from RoPE that leaves its pairs in halves", tracer.source(e)
    )


def _low_rank(tracer: Tracer, e: Element, rank: Axis, rows: int, what: str) -> LowRank:
    norm = rms_norm(tracer, e, rank)
    down = norm and linear(tracer, norm.x, rank.at, rows)
    if norm is None or down is None:
        raise mismatch(f"{what} do not come from the RMSNorm of a projection", tracer.source(e))
    return LowRank(down, norm)


def _writes(tracer: Tracer, found: Expansion) -> list[CacheWrite]:
    axes = found.attention.axes._replace(kv_head=Axis("kv_head", 1))
    parts = (found.latents, found.rank), (found.rope_keys, found.turned)
    writes = [cache_write(tracer, e, axes._replace(d=d)) for e, d in parts]
    if len({(w.grows, w.start, w.positions, w.capacity, w.dim) for w in writes}) != 1:
        raise DeclinedError(Reason.CACHE, "latents and rotated keys are cached in different ways")
    return writes


def prolog(tracer: Tracer, found: Expansion) -> Prolog:
    axes, plain, turned, rank = found.attention.axes, found.plain, found.turned, found.rank
    latents, rope_keys = _writes(tracer, found)
    scale, query = tracer.scaled(found.attention.query)

    def q_up(e: Element, at: Index) -> Linear | None:
        return linear(tracer, e, axes.head * axes.d.size + at, found.heads * axes.d.size)

    def kv_down(e: Element, at: Index) -> Linear | None:
        return linear(tracer, e, at + rank.size, rank.size + turned.size)

    tail = query.replace(axes.d, turned.at + plain.size)
    q = turn(tracer, tail, turned, lambda e, at: q_up(e, at + plain.size), "the queries")
    if q_up(query.replace(axes.d, plain.at), plain.at) != q.source:
        raise mismatch("the parts of a query are not of one projection", query)
    if q.source.weight.bias:
        raise mismatch("the queries' projection has a bias", query)
    k = turn(tracer, rope_keys.new, turned, kv_down, "the keys")
    if (q.rope, q.neighbours) != (k.rope, k.neighbours):
        raise mismatch("RoPE differs between heads, or between queries and keys", query)
    kv_low = _low_rank(tracer, latents.new, rank, rank.size + turned.size, "the latents")
    q_low, x = None, kv_low.down.x
    if q.source.x != x:
        q_rank = Axis("q_rank", q.source.depth.size)
        low = q.source.x.replace(q.source.depth, q_rank.at)
        q_low = _low_rank(tracer, low, q_rank, q_rank.size, "the queries")
        if q_low.norm.eps != kv_low.norm.eps:
            raise mismatch("the norms of queries and latents differ in eps", low)
    if k.source != kv_low.down or (q_low and q_low.down.x != x) or x.depends_on(rank):
        raise mismatch("queries, latents and keys are projections of different inputs", x)
    if (norm := biased_rms_norm(tracer, x, kv_low.down.depth)) is None or norm.zero_centered:
        raise mismatch("attention's input is not a plain RMSNorm", x)
    return Prolog(norm, q_low, q.source, kv_low, q.rope, q.neighbours, latents, rope_keys, scale)
