"""Recognises sums and gathers over the ranks of a process group."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.builder import Builder, aten
from ..graph.elements import Element, Tracer
from .attention import behind_moves
from .primitives import is_projection

_RESHAPES = ("view", "reshape", "to")


def is_wait(arg: Any) -> bool:
    return isinstance(arg, Node) and str(arg.target) == "_c10d_functional.wait_tensor.default"


def is_gather(node: Node) -> bool:
    return str(node.target) == "_c10d_functional.all_gather_into_tensor.default"


def _sum_behind(node: Node) -> Node | None:
    """The all-reduce whose sum `node` waits for."""
    launch = node.all_input_nodes[0] if is_wait(node) else node
    is_reduce = str(launch.target) == "_c10d_functional.all_reduce.default"
    return launch if is_wait(node) and is_reduce and launch.args[1] == "sum" else None


def summand(tracer: Tracer, e: Element) -> Element | None:
    """This rank's part, if `e` is a sum over ranks."""
    launch = _sum_behind((e := tracer.source(e)).node)
    return tracer.source(Element(launch.all_input_nodes[0], e.at)) if launch else None


def _private_sum(node: Any, user: Node, timeline: nodes.Timeline) -> Node | None:
    """The all-reduce of which `node` is a view, if its result goes nowhere else."""
    while nodes.is_tensor(node) and len(node.users) == 1:
        ours, theirs = nodes.value(node), nodes.value(user)
        if (ours.dtype, ours.device) != (theirs.dtype, theirs.device):
            return None
        if (launch := _sum_behind(node)) and launch in timeline.time:
            is_stale = timeline.changes(launch.all_input_nodes[0], launch, user)
            return launch if len(launch.users) == 1 and not is_stale else None
        node = node.args[0] if nodes.name(node) in _RESHAPES else None
    return None


def merge_sums(graph: Graph) -> None:
    """The sum of two all-reduces becomes one, as after routed experts and a shared one."""
    timeline = nodes.Timeline(graph)
    builder = Builder(graph, timeline)
    for add in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        first, second = (_private_sum(side, add, timeline) for side in add.args)
        if not first or not second or first is second or first.args[2] != second.args[2]:
            continue
        if not nodes.value(add).is_contiguous():
            continue
        builder.cursor, users = add.next, list(add.users)
        launch = builder.call(torch.ops._c10d_functional.all_reduce.default, add, *first.args[1:])
        total = builder.call(torch.ops._c10d_functional.wait_tensor.default, launch)
        total.meta["val"] = nodes.value(add)  # whose memory the later views share
        for user in users:
            user.replace_input_with(add, total)
        for old in (first, second):
            (wait,) = old.users
            wait.replace_all_uses_with(old.all_input_nodes[0])
            graph.erase_node(wait)
            graph.erase_node(old)


def _since(node: Node, start: Node) -> set[Node]:
    """The node and all that it is computed from, as far as they come after `start`."""
    inputs = (earlier for arg in node.all_input_nodes for earlier in _since(arg, start))
    return {node, *inputs} if start < node else set()


def _merge(gathers: list[Node], builder: Builder) -> None:
    first, parts = gathers[0], [gather.all_input_nodes[0] for gather in gathers]
    early = sorted({node for part in parts for node in _since(part, first)})
    read = {*parts, *(arg for node in early for arg in node.all_input_nodes)}
    if any(builder.timeline.changes(node, first, gathers[-1]) for node in read):
        return
    if not all(is_projection(node) or nodes.is_alias(node) for node in early):
        return
    for node in early:
        first.prepend(node)
    builder.cursor, start = first, 0
    joined = builder.call(aten.cat.default, parts, -1)
    launch = builder.call(
        torch.ops._c10d_functional.all_gather_into_tensor.default, joined, *first.args[1:]
    )
    whole = builder.call(torch.ops._c10d_functional.wait_tensor.default, launch)
    for gather, part in zip(gathers, parts, strict=True):
        (wait,), width = gather.users, nodes.shape(part)[-1]
        piece = builder.call(aten.narrow_copy.default, whole, -1, start, width)
        piece.meta["val"] = nodes.value(wait)  # whose memory the later views share
        wait.replace_all_uses_with(piece)
        start += width
    for gather in gathers:
        for node in (*gather.users, gather):
            builder.graph.erase_node(node)


def merge_gathers(graph: Graph) -> None:
    """Projections of one input are gathered at once, side by side."""
    alike = defaultdict[Any, list[Node]](list)
    for gather in filter(is_gather, graph.nodes):
        part = gather.all_input_nodes[0]
        projection, (*rows, width) = behind_moves(part), nodes.shape(part) or (0,)
        is_awaited = [*map(is_wait, gather.users)] == [True]
        if is_projection(projection) and is_awaited and rows and isinstance(width, int):
            x = behind_moves(projection.args[0])
            alike[x, *rows, nodes.value(part).dtype, *gather.args[1:]].append(gather)
    for gathers in alike.values():
        if len(gathers) > 1:
            _merge(gathers, Builder(graph, nodes.Timeline(graph)))
