"""Recognises sums over the ranks of a process group."""

from typing import Any

import torch
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.builder import Builder
from ..graph.elements import Element, Tracer

_RESHAPES = ("view", "reshape", "to")


def is_wait(arg: Any) -> bool:
    return isinstance(arg, Node) and str(arg.target) == "_c10d_functional.wait_tensor.default"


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
