"""Finds the largest fusions of layers with grouped-query attention, back halves, and LM heads."""

from contextlib import suppress

from torch.fx import Node

from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...passes.matching import Matcher, is_fusable
from ...passes.region import Fusion
from ...patterns import stages
from ...patterns.attention import Attention, attention, behind_moves, is_attention, shared_mask
from ...patterns.feed_forward import Mlp
from ...patterns.primitives import is_projection
from ..moe import output_moe
from . import fusions


def _layer(matcher: Matcher, front: stages.Front, found: Attention, end: Node) -> Fusion:
    mask, tracer = shared_mask(matcher.tracer(found.out.node), found), matcher.tracer(end)
    back = stages.back(tracer, end, found.axes.rows)
    if not (back and isinstance(back.block, Mlp) and stages.joins(tracer, front, found, back)):
        detail = "attention and the MLP do not share one residual stream and one eps"
        raise DeclinedError(Reason.PATTERN, detail, nodes.source_line(end))
    return fusions.whole_layer(front, found, mask, back, back.block)


def _layer_or_stages(matcher: Matcher, node: Node, after: Node | None, end: Node | None) -> None:
    """The projection `after` seems to take the attention `node`, and `end` to end its layer."""
    tracer = matcher.tracer(node)
    found, front = attention(tracer, node), None
    o = after and stages.output_projection(matcher.tracer(after), after, found.axes.rows)
    gate = stages.output_gate(matcher.tracer(after), o, found) if after and o else None
    with matcher.attempt(node):
        front = stages.front(tracer, found, gate)
        if end is not None:
            return matcher.take(_layer(matcher, front, found, end))
    if o and front:
        # Without gates the two stages below do the same, and give their own reasons.
        with matcher.attempt(node) if front.gate else suppress(DeclinedError):
            out, mask = stages.whole_input(o, found.axes.rows), shared_mask(tracer, found)
            return matcher.take(fusions.attention_front(front, found, mask, out))
    with matcher.attempt(node):
        matcher.take(fusions.qkv_rope_cache(front, found) if front else None)
    # A write that is about to move into an op must stay attention's input.
    writers = {front.keys.writer, front.values.writer} if front else set()
    keys, values = (
        tracer.source(e, lambda e: e.node in writers) for e in (found.keys, found.values)
    )
    matcher.take(fusions.paged_attention(found, keys, values, shared_mask(tracer, found)))


def _match_layers(matcher: Matcher) -> None:
    backs: dict[Node, stages.Back] = {}
    for node in matcher.free(lambda node: nodes.name(node) == "add" and is_fusable(node)):
        with matcher.attempt(node):
            if back := stages.back(matcher.tracer(node), node):
                backs[node] = back
    # The first projection of an attention counts. A second is its adapter's.
    projections = [*matcher.free(lambda node: is_projection(node) and is_fusable(node))]
    after = {stages.attention_behind(node.all_input_nodes[0]): node for node in projections[::-1]}
    ends = {
        stages.attention_behind(back.o.x.node): node
        for node, back in backs.items()
        if isinstance(back.block, Mlp)
    }
    for node in matcher.free(is_attention):
        with matcher.attempt(node):
            if not is_fusable(node):
                raise DeclinedError(Reason.DTYPE, f"no op takes {nodes.value(node).dtype}")
            _layer_or_stages(matcher, node, after.get(node), ends.get(node))
    for node in matcher.free(backs.__contains__):
        with matcher.attempt(node):
            back, block = backs[node], backs[node].block
            matcher.take(
                fusions.output_mlp(back, block)
                if isinstance(block, Mlp)
                else output_moe(back, block)
            )


def _match_heads(matcher: Matcher) -> None:
    projections = filter(is_projection, matcher.timeline.nodes)
    inputs = [behind_moves(each.all_input_nodes[0]) for each in projections]
    for node in matcher.free(lambda node: is_projection(node) and is_fusable(node)):
        # A quantised projection takes a matrix. Only the view after it has the norm's axes.
        views = [user for user in node.users if nodes.name(user) == "view"]
        out = views[0] if nodes.name(node) == "quantized_linear" and views else node
        out = stages.with_adapter(matcher.tracer(out), out)
        if head := stages.head(matcher.tracer(out), out):
            # A norm that feeds several projections is the start of a block that did not fuse.
            siblings = inputs.count(behind_moves(node.all_input_nodes[0]))
            with suppress(DeclinedError) if siblings > 1 else matcher.attempt(node):
                matcher.take(fusions.lm_head(head))


def match(matcher: Matcher) -> None:
    _match_layers(matcher)
    _match_heads(matcher)
