"""Finds the blocks of layers that are split over ranks.

An op computes this rank's part of a block. The all-reduce and the residual stay as the graph has
them, so the ranks need not agree on what they fuse.
"""

from torch.fx import Node

from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.indices import Axis
from ..passes.matching import Matcher, is_fusable
from ..passes.region import Fusion
from ..patterns import stages
from ..patterns.attention import attention, shared_mask
from ..patterns.collectives import is_wait, summand
from ..patterns.feed_forward import Mlp, gated_by_token, mixture, mlp
from ..patterns.primitives import (
    biased_rms_norm,
    both_orders,
    is_projection,
    mismatch,
    under_sigmoid,
)
from .deepseek_v4 import split
from .gqa import fusions
from .mla import latent_front
from .mla.expansion import expansion
from .mla.fusions import mla_block
from .moe import moe_block


def _attention_block(matcher: Matcher, out: Node, node: Node) -> Fusion | None:
    """`out` is a projection of what may be the attention `node`."""
    tracer, end = matcher.tracer(node), matcher.tracer(out)
    expanded = expansion(tracer, node)
    found = expanded.attention if expanded else attention(tracer, node)
    o = stages.output_projection(end, out, found.axes.rows)
    gate = stages.output_gate(end, o, found) if o and not expanded else None
    if not o or not stages.projects(end, o, found, gate):
        return None
    if expanded:
        fusion = mla_block(latent_front(tracer, expanded), o, out)
    else:
        front, mask = stages.front(tracer, found, gate), shared_mask(tracer, found)
        if gate and not front.gate:
            raise mismatch("attention's gate is not projected beside its queries", gate)
        fusion = fusions.attention_block(front, found, mask, o, out)
    return fusion if nodes.shape(fusion.activations[0])[-1] == o.outputs else None


def _feed_forward(tracer: Tracer, e: Element, rows: list[Axis], width: Axis) -> Fusion | None:
    if (found := mlp(tracer, e, width) or mixture(tracer, e, rows, width)) is None:
        return None
    if stages.as_matrix(e.node, rows) != (e, rows, width) or found.depth.size != width.size:
        raise mismatch("a block's result is not laid out as its input is", e)
    if (norm := biased_rms_norm(tracer, found.x, found.depth)) is None:
        raise mismatch("the MLP's input is not a plain RMSNorm", found.x)
    block = stages.Block(e.node, rows, found.depth, norm, tracer.dtype)
    return fusions.mlp_block(block, found) if isinstance(found, Mlp) else moe_block(block, found)


def _ungated(tracer: Tracer, e: Element, width: Axis) -> Element:
    """A shared expert's gate comes after the all-reduce."""
    gated = gated_by_token(tracer, e, width)
    return gated[1] if gated and summand(tracer, gated[1]) else e


def _is_cut(tracer: Tracer, e: Element, width: Axis, sums: int = 2) -> bool:
    """Whether a projection's all-reduce is among the terms of `e`, with a bias or a residual."""
    if part := summand(tracer, _ungated(tracer, e, width)):
        return is_projection(part.node)
    sides = tracer.pair(e, "add") if sums else None
    return any(_is_cut(tracer, side, width, sums - 1) for side in sides or ())


def _blocks(matcher: Matcher, node: Node) -> None:
    """Fuses the terms of the sum `node` that are blocks of a split layer."""
    if (result := stages.as_matrix(node, None)) is None:
        return
    tracer, (out, rows, width) = matcher.tracer(node), result
    if _is_cut(tracer, out, width):
        matcher.settle(node)
    for term, other in both_orders(tracer.pair(out, "add")):
        if (ungated := _ungated(tracer, term, width)) != term:
            matcher.settle(under_sigmoid(tracer, term)[0][0].node)
        part = summand(tracer, ungated)
        # A block that every rank has whole counts too, beside one that is split.
        if part is None and (_is_cut(tracer, term, width) or not _is_cut(tracer, other, width)):
            continue
        if not matcher.is_free((e := part or term).node):
            continue
        with matcher.attempt(node):
            is_summed = part and is_projection(e.node)
            if is_summed and (before := stages.attention_behind(e.node.all_input_nodes[0])):
                matcher.take(_attention_block(matcher, e.node, before))
            else:
                matcher.take(_feed_forward(tracer, e, rows, width))


def match(matcher: Matcher) -> None:
    if any(map(is_wait, matcher.timeline.nodes)):
        split.match(matcher)
        sums = matcher.free(lambda node: nodes.name(node) == "add" and is_fusable(node))
        for node in reversed(list(sums)):  # so that experts take their shared one with them
            if matcher.is_free(node):
                _blocks(matcher, node)
