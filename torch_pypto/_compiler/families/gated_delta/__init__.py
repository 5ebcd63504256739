"""Finds Gated DeltaNet, as a whole layer, before experts, or split over ranks."""

from collections.abc import Iterator
from contextlib import suppress

from torch.fx import Node

from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...graph.elements import MOVES
from ...passes.matching import Matcher, is_fusable
from ...passes.region import Fusion
from ...patterns import stages
from ...patterns.collectives import is_gather
from ...patterns.feed_forward import Mlp
from ...patterns.primitives import is_projection
from . import fusions
from .convolution import is_depthwise
from .inputs import Inputs, gathered, inputs, side_by_side
from .mixer import Mixer, mixer


def _outputs(matcher: Matcher) -> dict[Node, Node]:
    """For each convolution, the first projection of anything that comes from it."""
    behind, found = dict[Node, Node](), dict[Node, Node]()
    for node in matcher.timeline.nodes:
        conv = next((behind[arg] for arg in node.all_input_nodes if arg in behind), None)
        if is_depthwise(node):
            behind[node] = node
        elif conv and is_projection(node):
            found.setdefault(conv, node)
        elif conv:
            behind[node] = conv
    return found


def _readers(node: Node) -> Iterator[Node]:
    """The nodes that compute from this one, however it is moved first."""
    for user in node.users:
        yield from _readers(user) if nodes.name(user) in MOVES else [user]


def _sums(node: Node, count: int) -> Iterator[Node]:
    """The running sums that the node is a term of, up to the `count`-th."""
    for user in _readers(node) if count else ():
        if nodes.name(user) == "add" and is_fusable(user):
            yield user
            yield from _sums(user, count - 1)


def _back(matcher: Matcher, found: Mixer) -> stages.Back | None:
    for end in _sums(found.out, 3):  # with an adapter, the residual and the MLP
        with suppress(DeclinedError):  # said when the back half is tried alone
            back = stages.back(matcher.tracer(end), end, found.axes.rows)
            if back and (back.o.x, back.o.depth) == (found.o.x, found.o.depth):
                return back
    return None


def _layer(matcher: Matcher, first: Inputs, found: Mixer, front: Fusion) -> Fusion | None:
    back = _back(matcher, found)
    if back is None or not isinstance(back.block, Mlp):
        return None
    tracer, depth = matcher.tracer(back.out), first.projections[0].depth
    if not stages.continues(tracer, first.norm, depth, back):
        detail = "the recurrence and the MLP do not share one residual stream and one eps"
        raise DeclinedError(Reason.PATTERN, detail, nodes.source_line(back.out))
    return fusions.delta_layer(front, back, back.block)


def _layer_or_stages(matcher: Matcher, conv: Node, out: Node) -> None:
    tracer = matcher.tracer(out)
    found = mixer(tracer, conv, out)
    if any(map(is_gather, _readers(out))):
        return matcher.take(fusions.delta_output(gathered(tracer, found), found))
    first = inputs(tracer, found)
    front = fusions.delta_front(first, found)
    with matcher.attempt(conv):
        if layer := _layer(matcher, first, found, front):
            return matcher.take(layer)
    matcher.take(front)


def _match_inputs(matcher: Matcher) -> None:
    for gather in matcher.free(is_gather):
        node = gather.all_input_nodes[0]
        if (
            nodes.name(node) == "cat"
            and is_fusable(node)
            and (result := stages.as_matrix(node, None))
        ):
            with matcher.attempt(node):
                found = side_by_side(matcher.tracer(node), *result)
                matcher.take(found and fusions.delta_inputs(found, result[1], node))


def match(matcher: Matcher) -> None:
    outputs = _outputs(matcher)
    for conv, out in outputs.items():
        with matcher.attempt(conv):
            if not is_fusable(out):
                raise DeclinedError(Reason.DTYPE, f"no op takes {nodes.value(out).dtype}")
            _layer_or_stages(matcher, conv, out)
    if outputs:
        _match_inputs(matcher)
