"""Finds the feed-forward blocks between hyper-connections that are split over ranks.

The all-reduce stays as the graph has it, between the ops for a rank's part and `hyper_write`.
"""

from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...passes.matching import Matcher, is_fusable
from ...passes.region import Fusion
from ...patterns.collectives import summand
from ...patterns.feed_forward import mixture, mlp
from ...patterns.primitives import need
from ...patterns.stages import as_matrix
from . import connections, fusions


def _parts(tracer: Tracer, branch: Element) -> list[Element]:
    """What this rank computes of the branch, if any of that is summed over ranks."""
    terms = tracer.pair(tracer.source(branch), "add") or (branch,)
    parts = [summand(tracer, term) for term in terms]
    return [part or term for part, term in zip(parts, terms, strict=True)] if any(parts) else []


def _fusions(tracer: Tracer, write: connections.Write, parts: list[Element]) -> list[Fusion]:
    rows, width, found = write.rows, write.width, []
    for part in parts:
        detail = "what is summed over ranks is neither experts nor an MLP"
        block = need(mlp(tracer, part, width) or mixture(tracer, part, rows, width), detail, part)
        is_laid_out = as_matrix(part.node, rows) == (part, rows, width)
        detail = "a block's result is not laid out as its input is"
        need(is_laid_out and block.depth.size == width.size, detail, part)
        around = connections.around(tracer, block.x.replace(block.depth, width.at), write)
        found.append(fusions.hyper_block(around, block, part.node))
    return [*found, fusions.hyper_write(around, tracer.source(write.branch), block.x.node)]


def match(matcher: Matcher) -> None:
    for node in matcher.free(lambda node: nodes.name(node) == "add" and is_fusable(node)):
        tracer = matcher.tracer(node)
        if (write := connections.write(tracer, node)) and (parts := _parts(tracer, write.branch)):
            matcher.settle(node)
            matcher.settle(tracer.source(write.branch).node)
            with matcher.attempt(node):
                for fusion in _fusions(tracer, write, parts):
                    matcher.take(fusion)
