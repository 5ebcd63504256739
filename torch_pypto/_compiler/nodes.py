"""Facts about the nodes of an ATen graph: shapes, arguments, aliases and writes."""

import operator
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._contracts.dense import INT8_LINEAR
from .indices import Size, as_size

_FRAME = re.compile(r'File "(.+)", line (\d+)')
# One of these may stand for its in-place twin, and keeps the twin's fake value and storage.
OUT_OF_PLACE = (
    *("add", "sub", "mul", "div", "neg", "silu", "rsqrt", "masked_fill"),
    *("index_copy", "scatter", "scatter_add"),
)


def value(node: Node) -> Tensor:
    return node.meta["val"]


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(arg.meta.get("val"), Tensor)


def shape(node: Node) -> tuple[Size, ...]:
    if "sizes" not in node.meta:
        node.meta["sizes"] = tuple(map(as_size, value(node).shape))
    return node.meta["sizes"]


def integer(arg: Node | int) -> Size:
    return as_size(arg.meta["val"]) if isinstance(arg, Node) else arg


def name(node: Node) -> str:
    """The ATen op without its overload, such as "add", or "int8_linear"; otherwise empty."""
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
        return node.target.overloadpacket.__name__
    if node.target is INT8_LINEAR.op:
        return INT8_LINEAR.name
    if str(node.target) == "transformers.grouped_mm_fallback.default":
        return "_grouped_mm"  # which it stands in for, in dtypes that PyTorch's cannot be traced in
    return "getitem" if node.target is operator.getitem else ""


def arguments(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by the names in its schema, with defaults."""
    assert isinstance(node.target, torch._ops.OpOverload)
    return {
        spec.name: node.args[i]
        if i < len(node.args)
        else node.kwargs.get(spec.name, spec.default_value)
        for i, spec in enumerate(node.target._schema.arguments)
    }


def storage(node: Node) -> int | None:
    """Equal for nodes that share memory."""
    if not is_tensor(node) or value(node).layout != torch.strided:
        return None
    return value(node).untyped_storage()._cdata


def written(node: Node) -> list[Node]:
    """The arguments that the node changes in place."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return []
    if name(node) == "detach_":  # follows every torch.tensor(), and changes no value
        return []
    named, found = arguments(node), list[Node]()
    for spec in node.target._schema.arguments:
        if spec.alias_info is not None and spec.alias_info.is_write:
            torch.fx.map_arg(named[spec.name], found.append)
    return found


def is_alias(node: Node) -> bool:
    """Whether the node only makes a view, or asks for a size, and so reads no element."""
    if name(node) in ("getitem", "split", "split_with_sizes", "chunk", "unbind", "sym_size"):
        return True
    inputs = node.all_input_nodes
    return (
        node.op == "call_function"
        and is_tensor(node)
        and bool(inputs)
        and storage(node) == storage(inputs[0])
        and not written(node)
        and name(node) not in OUT_OF_PLACE
    )


def source_line(node: Node) -> str:
    """The innermost line of the user's code that made the node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")]
    return "{}:{}".format(*(users or frames)[-1]) if frames else ""


class Timeline:
    """The order of a graph's nodes, and when each piece of memory is written."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = list(graph.nodes)
        self.time = {node: i for i, node in enumerate(self.nodes)}
        self._writes: dict[int | None, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for target in written(node):
                self._writes[storage(target)].append(node)

    def writes(self, node: Node) -> list[Node]:
        """Every write to the node's memory, in order."""
        return self._writes.get(storage(node), [])

    def changes(self, node: Node, after: Node, before: Node) -> bool:
        return any(self.time[after] < self.time[w] < self.time[before] for w in self.writes(node))
