"""Runs a graph's `cpu` decode ops back to back, wherever nothing between them needs a result."""

from collections.abc import Callable
from typing import Any

from torch._subclasses import FakeTensor
from torch.fx import GraphModule

from .._contracts.registry import CONTRACTS
from .._executors.host_queue import deferred, flush
from .._ops import launch
from . import nodes
from .replaying import is_decode_step, launches


def _insert_flushes(module: GraphModule) -> None:
    ours = {contract.op for contract in CONTRACTS.values()}
    read, written = set[int | None](), set[int | None]()
    for node in list(module.graph.nodes):
        uses = {nodes.storage(arg) for arg in node.all_input_nodes} - {None}
        writes = set(map(nodes.storage, nodes.written(node)))
        if node.target in ours:
            read |= uses
            written |= writes | {nodes.storage(node)}
        elif (uses & written and not nodes.is_alias(node)) or writes & read:
            with module.graph.inserting_before(node):
                module.graph.call_function(flush)
            read, written = set(), set()


def _launch_directly(module: GraphModule) -> None:
    """Except on a tensor subclass, which needs the dispatcher."""
    for name, contract in CONTRACTS.items():
        for node in module.graph.find_nodes(op="call_function", target=contract.op):
            tensors = map(nodes.value, filter(nodes.is_tensor, node.all_input_nodes))
            if not node.kwargs and all(type(tensor) is FakeTensor for tensor in tensors):
                node.target, node.args = launch, (name, *node.args)


def queued(module: GraphModule) -> Callable[..., Any]:
    if not is_decode_step(module) or all(each["executor"] != "cpu" for each in launches(module)):
        return module.forward
    _insert_flushes(module)
    _launch_directly(module)
    module.recompile()

    def run(*args: Any) -> Any:
        with deferred():
            return module.forward(*args)

    return run
