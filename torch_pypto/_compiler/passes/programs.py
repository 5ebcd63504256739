"""Joins a graph's ops into lists, each of which one node runs to its end.

On the host a list is walked by one team of threads. On a device its ops share the work on their
step's tensors.
"""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node

from ..._ops.contract import Contract
from ..._ops.families import CONTRACTS
from ..._ops.families.deepseek_v4.attention import COMPRESSOR_PAGING
from ..._runtime import masks, program, unpaged
from ..._runtime.shared import STEP_TENSORS, Shared
from ..graph import nodes

_BY_OP: dict[Any, Contract] = {contract.op: contract for contract in CONTRACTS.values()}
_STEP_TENSORS = (*STEP_TENSORS, *COMPRESSOR_PAGING.split())


def run_ops(ops: Sequence[Any], arguments: Sequence[Any], shared: Sequence[Shared]) -> list[Tensor]:
    """`ops` has each call's name and links, and where its masks are."""
    calls = []
    for (op, links, places), args, each in zip(ops, arguments, shared, strict=True):
        in_blocks = any(type(args[place]) is masks.Rows for place in places)
        calls.append(program.Call(op, [*args], links, each, None, in_blocks))
    return program.run(calls)


def mask_or_rows(mask: Tensor, *values: float) -> Tensor | masks.Rows:
    rows = masks.of_tensor(mask, *values)
    return rows if rows.is_large else rows.whole()


def lengths_unless_rows(mask: Tensor | masks.Rows) -> Tensor | None:
    return unpaged.masked_lengths(mask) if isinstance(mask, Tensor) else None


def new_shared() -> Shared:
    return Shared()


def _is_ours(node: Node) -> bool:
    """A tensor subclass needs the dispatcher."""
    tensors = map(nodes.value, filter(nodes.is_tensor, node.all_input_nodes))
    return node.target in _BY_OP and not node.kwargs and all(type(x) is FakeTensor for x in tensors)


def _mask_places(op: Node) -> tuple[int, ...]:
    return tuple(i for i, arg in enumerate(op.args) if getattr(arg, "target", 0) is mask_or_rows)


def _keep_masks_as_they_are(module: GraphModule) -> None:
    """A large one is turned to fp32 a block of rows at a time, if only ops and lengths use it."""
    for mask in module.graph.find_nodes(op="call_function", target=unpaged.additive_mask):
        lengths = [user for user in mask.users if user.target is unpaged.masked_lengths]
        ops = {*mask.users, *(user for each in lengths for user in each.users)} - {*lengths}
        if all(_is_ours(op) and _takes_with_lengths(op, mask, lengths) for op in ops):
            mask.target = mask_or_rows
            for each in lengths:
                each.target = lengths_unless_rows


def _takes_with_lengths(op: Node, mask: Node, lengths: list[Node]) -> bool:
    named = nodes.arguments(op)
    pairs = ((named.get(f"{x}mask"), named.get(f"{x}lengths")) for x in ("", "index_"))
    is_plain = named.get("query_starts") is not None and "streams" not in named
    return is_plain and any(own is mask and its in lengths for own, its in pairs)


def _memory(args: Sequence[Node]) -> set[int | None]:
    return set(map(nodes.storage, args)) - {None}


def _is_same(view: Node, result: Node) -> bool:
    if not nodes.is_tensor(view) or nodes.storage(view) != nodes.storage(result):
        return False
    a, b = nodes.value(view), nodes.value(result)
    is_alike = (nodes.shape(view), a.dtype) == (nodes.shape(result), b.dtype)
    return is_alike and a.is_contiguous() and b.is_contiguous()


class _Sharing:
    """Gives ops one `Shared` for as long as they agree on the step's tensors."""

    def __init__(self, module: GraphModule) -> None:
        self._timeline = nodes.Timeline(module.graph)
        self._known: list[tuple[dict[str, Any], Node]] = []

    def of(self, op: Node) -> Node:
        own = {n: arg for n, arg in nodes.arguments(op).items() if n in _STEP_TENSORS}
        end = self._timeline.nodes[-1]
        stays = not any(self._timeline.changes(arg, op, end) for arg in own.values() if arg)
        for named, shared in self._known if stays else ():
            if all(named.get(name, arg) is arg for name, arg in own.items()):
                named.update(own)
                return shared
        with op.graph.inserting_before(op):
            shared = op.graph.call_function(new_shared)
        if stays:
            self._known.append((own, shared))
        return shared


class _List:
    """Ops that wait for the node that runs them, and the views of their results."""

    def __init__(self) -> None:
        self.ops: list[Node] = []
        self.links: list[list[tuple[int, int]]] = []
        self.shared: list[Node] = []
        self.views: list[Node] = []
        self.late: set[Node] = set()
        self.read, self.written = set[int | None](), set[int | None]()

    def links_of(self, op: Node) -> list[tuple[int, int]] | None:
        """None if the op takes something of an earlier result that is not just that result."""
        links = []
        for position, arg in enumerate(op.args):
            if isinstance(arg, Node) and arg in self.late:
                same = [i for i, earlier in enumerate(self.ops) if _is_same(arg, earlier)]
                if not same:
                    return None
                links.append((position, same[-1]))
        return links

    def add(self, op: Node, links: list[tuple[int, int]], shared: Node) -> None:
        self.ops.append(op)
        self.links.append(links)
        self.shared.append(shared)
        self.late.add(op)
        self.read |= _memory(op.all_input_nodes)
        self.written |= _memory([op, *nodes.written(op)])

    def can_precede(self, node: Node) -> bool:
        """Whether the node may run before the ops, though it stands after them."""
        if node.op == "output" or self.late.intersection(node.all_input_nodes):
            return False
        reads = not nodes.is_alias(node) and _memory(node.all_input_nodes) & self.written
        return not reads and not _memory(nodes.written(node)) & self.read

    def place(self, before: Node) -> None:
        if not self.ops:
            return
        graph = before.graph
        arguments = [
            [None if position in dict(links) else arg for position, arg in enumerate(op.args)]
            for op, links in zip(self.ops, self.links, strict=True)
        ]
        ops = [
            (_BY_OP[op.target].name, tuple(x), _mask_places(op))
            for op, x in zip(self.ops, self.links, strict=True)
        ]
        with graph.inserting_before(before):
            results = graph.call_function(run_ops, (tuple(ops), arguments, self.shared))
            taken = [graph.call_function(operator.getitem, (results, i)) for i in range(len(ops))]
        for view in self.views:
            before.prepend(view)
        for op, result in zip(self.ops, taken, strict=True):
            result.meta = op.meta
            op.replace_all_uses_with(result)
        for node in (*self.ops, *reversed(self.views), *taken):
            if not node.users:
                graph.erase_node(node)


def join_ops(module: GraphModule, together: bool) -> None:
    """A list holds the results of all its ops, so unless `together` each has one."""
    _keep_masks_as_they_are(module)
    sharing, waiting = _Sharing(module), _List()
    shared = {node: sharing.of(node) for node in list(module.graph.nodes) if _is_ours(node)}
    for node in list(module.graph.nodes):
        if node in shared:
            if (links := waiting.links_of(node)) is None or not together:
                waiting.place(node)
                waiting, links = _List(), []
            waiting.add(node, links, shared[node])
        elif nodes.is_alias(node) and waiting.late.intersection(node.all_input_nodes):
            waiting.views.append(node)
            waiting.late.add(node)
        elif not together or not waiting.can_precede(node):
            waiting.place(node)
            waiting = _List()
    module.recompile()
