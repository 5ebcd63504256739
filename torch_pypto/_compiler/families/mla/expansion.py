"""Recognises attention whose keys and values are projected from one latent for each position."""

from dataclasses import dataclass

from torch.fx import Node

from ...._runtime.errors import DeclinedError
from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...graph.indices import ZERO, Axis, Index
from ...patterns.attention import Attention, uneven_attention
from ...patterns.primitives import Linear, is_projection, linear, mismatch, without_adapter


@dataclass(frozen=True)
class Expansion:
    """A key is `plain` elements from the latent, and then `turned` ones that all heads share."""

    attention: Attention
    up: Linear
    latents: Element  # over `rank`
    rope_keys: Element  # over `turned`
    rank: Axis
    plain: Axis
    turned: Axis

    @property
    def heads(self) -> int:
        return self.attention.axes.kv_head.size


def _looks_latent(tracer: Tracer, found: Attention) -> bool:
    """Whether the values and the start of a key, but not its end, come from one projection."""
    d, values = found.axes.d, tracer.source(found.values)
    ends = (tracer.source(found.keys.replace(d, at)).node for at in (ZERO, Index(d.size - 1)))
    is_projected = is_projection(without_adapter(tracer, values).node)
    return is_projected and [end is values.node for end in ends] == [True, False]


def expansion(tracer: Tracer, node: Node) -> Expansion | None:
    """None if the attention `node` is of another kind. If it is nearly latent, says why not."""
    try:
        found = uneven_attention(tracer, node)
    except DeclinedError:
        return None
    if not _looks_latent(tracer, found):
        return None
    axes, value, values = found.axes, found.value, tracer.source(found.values)
    rows, head = nodes.shape(values.node)[-1], axes.kv_head
    plain = Axis("plain", rows // head.size - value.size)
    turned, first = Axis("turned", axes.d.size - plain.size), head.at * (rows // head.size)
    if axes.group.size != 1 or rows % head.size or not 0 < plain.size < axes.d.size:
        raise mismatch("the latent is not projected to a key and a value for each head", values)
    up = linear(tracer, values, first + plain.size + value.at, rows)
    keys = linear(tracer, found.keys.replace(axes.d, plain.at), first + plain.at, rows)
    if up is None or up != keys or up.x.depends_on(head, plain, value):
        raise mismatch("keys and values are not the parts of one projection of a latent", values)
    if not up.is_float:
        raise mismatch(
            "an up-projection that is quantised or has a bias cannot be absorbed", values
        )
    rope_keys, rank = (
        found.keys.replace(axes.d, turned.at + plain.size),
        Axis("rank", up.depth.size),
    )
    if tracer.source(rope_keys).depends_on(head):
        raise mismatch("the rotated part of the keys differs between heads", rope_keys)
    # Not at their sources, which may lie before the write to a cache.
    product = without_adapter(tracer, values)
    latents = product.moved(product.node.all_input_nodes[0], -1, rank.at)
    return Expansion(found, up, latents, rope_keys.replace(head, ZERO), rank, plain, turned)
