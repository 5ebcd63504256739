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


def _join(buffer: Node, timeline: nodes.Timeline) -> None:
    """An empty tensor whose slices are filled in turn becomes a `cat`."""
    writes, dims, end = timeline.writes(buffer), set[int](), 0
    slices, parts = ([write.args[i] for write in writes if len(write.args) > 1] for i in (0, 1))
    for write in writes:
        if nodes.name(write) != "copy_" or write.users:
            return
        target, part, _ = nodes.arguments(write).values()
        if nodes.name(target) != "slice" or len(target.users) != 1 or not _is_like(target, part):
            return
        whole, dim, start, _, step = nodes.arguments(target).values()
        is_stale = timeline.changes(part, write, writes[-1])
        if whole is not buffer or (nodes.integer(start or 0), step) != (end, 1) or is_stale:
            return
        dims.add(dim % len(nodes.shape(buffer)))
        end += nodes.shape(target)[dim]
    readers = set(buffer.users) - set(slices)
    if len(dims) != 1 or nodes.shape(buffer)[dim := dims.pop()] != end:
        return
    if not nodes.value(buffer).is_contiguous() or any(each < writes[-1] for each in readers):
        return
    builder = Builder(buffer.graph, timeline)
    builder.cursor = writes[-1]
    joined = builder.call(aten.contiguous.default, builder.call(aten.cat.default, parts, dim))
    joined.meta = buffer.meta
    buffer.replace_all_uses_with(joined, readers.__contains__)
    for write in writes:
        buffer.graph.erase_node(write)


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
    for node in timeline.nodes:
        sharing[nodes.storage(node)].append(node)
    for node in timeline.nodes:
        if nodes.name(node) in _EMPTY:
            _join(node, timeline)
        elif nodes.name(node) == "copy_" and not node._erased and is_wait(node.args[1]):
            _forward(node, sharing)
