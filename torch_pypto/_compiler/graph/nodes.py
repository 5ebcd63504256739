"""Facts about the nodes of an ATen graph: shapes, arguments, aliases and writes."""

import operator
import re
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .indices import Size, as_size

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_SEARCHED = 200  # nodes; a block has about as many between two of its landmarks
# One of these may stand for its in-place twin, and keeps the twin's fake value and storage.
OUT_OF_PLACE = (
    *("add", "sub", "mul", "div", "neg", "silu", "rsqrt", "masked_fill"),
    *("clamp", "index_copy", "scatter", "scatter_add"),
)
SPLITS = ("split", "split_with_sizes", "tensor_split", "chunk", "unbind")
_OTHER_NAMES = {
    "pypto.int8_linear.default": "quantized_linear",
    "_torch_pypto.quantized_experts.default": "quantized_experts",
    # It stands in for PyTorch's, in dtypes that the latter cannot be traced in.
    "transformers.grouped_mm_fallback.default": "_grouped_mm",
}


def value(node: Node) -> Tensor:
    return node.meta["val"]


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(arg.meta.get("val"), Tensor)


def shape(node: Node) -> tuple[Size, ...]:
    if "sizes" not in node.meta:
        node.meta["sizes"] = tuple(map(as_size, value(node).shape))
    return node.meta["sizes"]


def integer(arg: Any) -> Size:
    return as_size(arg.meta["val"]) if isinstance(arg, Node) else arg


def name(node: Node) -> str:
    """The ATen op without its overload, such as "add", or one of a few others; otherwise empty."""
    if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
        return node.target.overloadpacket.__name__
    return "getitem" if node.target is operator.getitem else _OTHER_NAMES.get(str(node.target), "")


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
    if name(node) in ("getitem", "sym_size", *SPLITS):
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


def nearest(node: Node, wanted: Callable[[Node], bool]) -> Node | None:
    """A guess at a landmark behind `node`, whose sizes let elements be followed."""
    seen, pending = {node}, deque([node])
    while pending and len(seen) < _SEARCHED:
        if wanted(node := pending.popleft()):
            return node
        pending.extend(arg for arg in node.all_input_nodes if arg not in seen)
        seen.update(node.all_input_nodes)
    return None


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_ours = getattr(node.target, "__module__", "").startswith("torch_pypto")
        is_pure = not node.is_impure() and (name(node) or is_ours)
        is_pure = is_pure or name(node) == "_assert_tensor_metadata"  # which tracing has checked
        if node.op == "call_function" and not node.users and is_pure and not written(node):
            graph.erase_node(node)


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
