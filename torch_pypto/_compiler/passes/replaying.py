"""Runs a graph whose ops are on a device: as one step, and replayed if that was asked for."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._ops.families import CONTRACTS
from ..._runtime import replay
from ..._runtime.errors import Refusal
from ..graph import nodes
from .programs import join_ops


def launches(module: GraphModule) -> list[dict[str, Any]]:
    """The named arguments of each of our ops."""
    ours = {contract.op for contract in CONTRACTS.values()}
    return [nodes.arguments(node) for node in module.graph.nodes if node.target in ours]


def _memory(args: Iterable[Any]) -> set[int | None]:
    return {nodes.storage(arg) for arg in args if nodes.is_tensor(arg)}


def _written(module: GraphModule) -> set[int | None]:
    return _memory(target for node in module.graph.nodes for target in nodes.written(node))


def _paged_steps(module: GraphModule) -> list[Node]:
    """Where a patched model runs layers on a PagedCache."""
    return [n for n in module.graph.nodes if str(n.target) == "_torch_pypto.paged_layers.default"]


def is_decode_step(module: GraphModule) -> bool:
    mixers = [each for each in launches(module) if "lengths" in each or "states_from" in each]
    decodes = [not each.get("query_starts") for each in mixers]
    decodes += [nodes.shape(step)[1] == 1 for step in _paged_steps(module)]
    return bool(decodes) and all(decodes)


def _is_data_dependent(node: Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return torch.Tag.data_dependent_output in tags or bool(node.meta.get("unbacked_bindings"))


def _obstacle(module: GraphModule, device: torch.device) -> str | None:
    """Why a replay would not do what the graph does."""
    if _paged_steps(module):
        return replay.PAGED_AND_COMPILED
    if any(launch["executor"].startswith("ascend-cann") for launch in launches(module)):
        return "CANN's attention takes lengths from the host, which only `patch` has"
    for node in module.graph.nodes:
        if nodes.is_tensor(node) and node.users and nodes.value(node).device != device:
            return f"it has a tensor on {nodes.value(node).device}"
        if _is_data_dependent(node):
            return "it reads a tensor's values on the host"
    inputs = _memory(module.graph.find_nodes(op="placeholder"))
    results = module.graph.output_node().all_input_nodes
    if inputs & _memory(results):
        return "it returns one of its inputs, or a view of one"
    return None


def _replayed(module: GraphModule, device: torch.device, examples: Sequence[Any]) -> Any:
    inputs, written = module.graph.find_nodes(op="placeholder"), _written(module)
    in_place = written | _memory(
        arg
        for launch in launches(module)
        for name, arg in launch.items()
        if name.endswith(("_weight", "_cache"))
    )
    used = [i for i, node in enumerate(inputs) if node.users]
    copied = [
        i
        for i in used
        if nodes.is_tensor(inputs[i])
        and nodes.storage(inputs[i]) not in in_place
        and not isinstance(examples[i], torch.nn.Parameter)
        and not hasattr(examples[i], "_dynamo_static_input_type")
    ]
    held = [i for i in used if i not in copied]
    changed = [i for i in held if nodes.storage(inputs[i]) in written]
    join_ops(module, together=True)
    forward, replayer = module.forward, replay.Replayer(device)

    def with_copies(args: Sequence[Any], *copies: Tensor) -> Any:
        replaced = dict(zip(copied, copies, strict=True))
        return forward(*(replaced.get(i, arg) for i, arg in enumerate(args)))

    def run(*args: Any) -> Any:
        function = partial(with_copies, args)
        results = replayer(function, [args[i] for i in copied], tuple(args[i] for i in held))
        torch._C._increment_version([args[i] for i in changed])
        return results

    return run


def device_of(module: GraphModule) -> torch.device | None:
    """The device of the graph's ops, unless that is the host or it has none."""
    firsts = (nodes.value(next(iter(launch.values()))) for launch in launches(module))
    return next((first.device for first in firsts if not (first.is_cpu or first.is_meta)), None)


def on_device(
    module: GraphModule, device: torch.device, examples: Sequence[Any], replays: bool
) -> tuple[Callable[..., Any], list[Refusal]]:
    """Only a decode step is replayed: a prefill's sizes seldom come again."""
    why = _obstacle(module, device) if replays and is_decode_step(module) else ""
    if why is None:
        return _replayed(module, device, examples), []
    join_ops(module, together=False)
    return module.forward, [replay.refusal(why)] if why else []
