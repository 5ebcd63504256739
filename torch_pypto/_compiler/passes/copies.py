"""Takes out `copy_` where it only fills a tensor that the graph itself made."""

from collections import defaultdict

from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.builder import Builder, aten
from ..patterns.collectives import is_wait

_EMPTY = ("empty", "new_empty", "empty_like")


def _is_like(target: Node, source: object) -> bool:
    if not isinstance(source, Node) or not nodes.is_tensor(source):
        return False
    a, b = nodes.value(target), nodes.value(source)
    return (nodes.shape(target), a.dtype, a.device) == (nodes.shape(source), b.dtype, b.device)


def _parts(buffer: Node, timeline: nodes.Timeline, view: str) -> tuple[list[Node], int] | None:
    """What is copied in turn to each such `view` along one dimension, before anything reads it."""
    writes, parts, dims, end = timeline.writes(buffer), list[Node](), set[int](), 0
    for write in writes:
        if nodes.name(write) != "copy_" or write.users:
            return None
        target, part, _ = nodes.arguments(write).values()
        if nodes.name(target) != view or len(target.users) != 1 or not _is_like(target, part):
            return None
        whole, dim, start, *rest = nodes.arguments(target).values()
        is_next = nodes.integer(start or 0) == end and rest[1:] in ([], [1])
        if whole is not buffer or not is_next or timeline.changes(part, write, writes[-1]):
            return None
        parts.append(part)
        dims.add(dim % len(nodes.shape(buffer)))
        end += nodes.shape(target)[dim] if view == "slice" else 1
    if len(dims) != 1 or nodes.shape(buffer)[dim := dims.pop()] != end:
        return None
    readers = set(buffer.users) - {write.args[0] for write in writes}
    return None if any(each < writes[-1] for each in readers) else (parts, dim)


def _join(buffer: Node, builder: Builder, view: str) -> None:
    """A tensor whose slices are filled in turn becomes a `cat`, and whose rows are, a `stack`."""
    if (found := _parts(buffer, builder.timeline, view)) is None:
        return
    writes, like = builder.timeline.writes(buffer), nodes.value(buffer)
    builder.cursor, views = writes[-1], [write.all_input_nodes[0] for write in writes]
    joined = builder.call(aten.cat.default if view == "slice" else aten.stack.default, *found)
    if like.is_contiguous():
        joined = builder.call(aten.contiguous.default, joined)
    else:  # later views were traced against the buffer's strides
        strides = [x if isinstance(x, int) else x.node.hint for x in like.stride()]
        order = sorted(range(like.ndim), key=strides.__getitem__, reverse=True)
        joined = builder.call(aten.permute.default, joined, order)
        joined = builder.call(aten.contiguous.default, joined)
        joined.meta["val"] = like.permute(order)
        joined = builder.call(aten.permute.default, joined, [*map(order.index, range(like.ndim))])
    joined.meta = buffer.meta
    buffer.replace_all_uses_with(joined, lambda user: user not in views)
    for node in (*writes, *views, buffer):
        buffer.graph.erase_node(node)


def _forward(write: Node, sharing: dict[int | None, list[Node]]) -> None:
    """`x.copy_(y)` becomes `y`, where nothing else can see either of them afterwards."""
    target, source, _ = nodes.arguments(write).values()
    if not _is_like(target, source) or len(source.users) != 1:
        return
    aliases = [node for node in sharing[nodes.storage(target)] if node < write]
    private = all(node.op == "call_function" for node in (source, *aliases))
    unseen = all(user <= write for alias in aliases for user in alias.users)
    contiguous = all(nodes.value(node).is_contiguous() for node in (target, source))
    if private and unseen and contiguous and sharing[nodes.storage(source)] == [source]:
        source.meta["val"] = nodes.value(write)  # whose memory the later views share
        write.replace_all_uses_with(source)
        write.graph.erase_node(write)


def remove_copies(graph: Graph) -> None:
    timeline, sharing = nodes.Timeline(graph), defaultdict[int | None, list[Node]](list)
    builder = Builder(graph, timeline)
    for node in timeline.nodes:
        sharing[nodes.storage(node)].append(node)
    for node in timeline.nodes:
        if nodes.name(node) in _EMPTY and nodes.value(node).is_contiguous():
            _join(node, builder, "slice")
        elif nodes.name(node) == "copy_" and not node._erased and is_wait(node.args[1]):
            _forward(node, sharing)


def stack_filled(graph: Graph) -> None:
    """For the results of a loop. Comes after the guards on sizes, which it compares."""
    builder = Builder(graph, nodes.Timeline(graph))
    for node in builder.timeline.nodes:
        if nodes.name(node) in (*_EMPTY, "zeros", "zeros_like"):
            _join(node, builder, "select")
