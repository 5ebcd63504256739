"""Finds the blocks between hyper-connections, and the head that joins the streams."""

from torch.fx import Node

from ...graph import nodes
from ...graph.elements import Tracer
from ...passes.matching import Matcher, is_fusable
from ...passes.region import Fusion
from ...patterns.attention import behind_moves
from ...patterns.choices import summed
from ...patterns.feed_forward import mixture
from ...patterns.primitives import is_projection, linear, need, rms_norm
from . import connections, fusions
from .reading import every_element
from .windowed import windowed


def _block(tracer: Tracer, write: connections.Write) -> Fusion:
    rows, width = write.rows, write.width
    if experts := mixture(tracer, write.branch, rows, width):
        need(experts.depth.size == width.size, "the experts' input has another width", experts.x)
        x = experts.x.replace(experts.depth, width.at)
        return fusions.hyper_moe(connections.around(tracer, x, write), experts)
    attention = windowed(tracer, write.branch, rows, width)
    around = connections.around(tracer, attention.x, write)
    need(attention.eps == around.read.norm.eps, "attention's norms differ in eps", attention.x)
    return fusions.hyper_attention(around, attention)


def _match_blocks(matcher: Matcher) -> None:
    for node in matcher.free(lambda node: nodes.name(node) == "add" and is_fusable(node)):
        tracer = matcher.tracer(node)
        if write := connections.write(tracer, node):
            with matcher.attempt(node):
                matcher.take(_block(tracer, write))


def _joins_streams(matcher: Matcher, node: Node) -> bool:
    """Fuses what computes `node`, if that is the last read of the streams."""
    if not is_fusable(node) or not nodes.shape(node):
        return False
    tracer, (out, rows, width) = matcher.tracer(node), every_element(node)
    if (norm := rms_norm(tracer, out, width)) and summed(tracer, norm.x, "stream"):
        with matcher.attempt(node):
            read = connections.read(tracer, out, width, parts=1)
            # With more scales, it is the read of a block that did not fuse.
            if nodes.shape(read.mix.scale.node) == (1,):
                matcher.take(fusions.hyper_head(node, rows, read))
                return True
    return False


def _match_heads(matcher: Matcher) -> None:
    projections = list(matcher.free(lambda node: is_projection(node) and is_fusable(node)))
    results, joined = matcher.timeline.nodes[-1].all_input_nodes, set[Node]()
    for node in (*results, *(each.all_input_nodes[0] for each in projections)):
        if behind_moves(node) not in joined and _joins_streams(matcher, node):
            joined.add(behind_moves(node))
    for node in projections:
        if behind_moves(node.all_input_nodes[0]) in joined:
            out, rows, width = every_element(node)
            if head := linear(matcher.tracer(node), out, width.at, width.size):
                with matcher.attempt(node):
                    matcher.take(fusions.plain_head(node, rows, head))


def match(matcher: Matcher) -> None:
    _match_blocks(matcher)
    _match_heads(matcher)
