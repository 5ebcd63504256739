"""Replaces each matched region with its op."""

import torch
from torch.fx import GraphModule, Node

from ..._ops.operands import Operands
from ..._runtime.choice import choose
from ..._runtime.errors import Refusal
from ..graph import nodes
from ..graph.builder import Builder
from .region import Region
from .verify import Verifier


class RefusedError(Exception):
    """A match whose op does not take its arguments. The graph is left half rewritten."""

    def __init__(self, op: str, cause: Exception) -> None:
        super().__init__(f"{op}: {cause}".partition("\n")[0])
        self.op = op


def _shares_memory(node: Node) -> bool:
    reshapes_in_place = torch.Tag.inplace_view in getattr(node.target, "tags", ())
    writes = nodes.is_tensor(node) and bool(nodes.written(node)) and not reshapes_in_place
    return writes or nodes.is_alias(node)


def _refresh_views(module: GraphModule, views: set[Node], changed: set[Node]) -> None:
    """Makes the fake values of views of what was replaced share memory with its replacement."""
    for node in [n for n in module.graph.nodes if n in views or nodes.is_alias(n)]:
        if changed.intersection(node.all_input_nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), nodes.value)
            node.meta["val"] = node.target(*args, **kwargs)
            changed.add(node)


def _launch(builder: Builder, region: Region, executor: str, refusals: list[Refusal]) -> Node:
    contract = region.fusion.contract
    call = region.fusion.arguments(builder) | Operands[Node](executor=executor)
    for name, value in vars(call).items():
        if name not in contract.taken and (value is True or isinstance(value, Node)):
            raise ValueError(f"it takes no {name}")
    fakes = torch.fx.map_arg(contract.positional(call), lambda node: node.meta["val"])
    call.executor = choose(contract, contract.bind(fakes), refusals.extend)
    args = list(contract.positional(call))
    while args[-1] is None:  # each argument costs time at every call
        args.pop()
    return builder.call(contract.op, *args)


def rewrite(
    module: GraphModule,
    timeline: nodes.Timeline,
    regions: list[Region],
    executor: str,
    verify: bool,
) -> list[Refusal]:
    """Returns why any op fell to the `reference` executor."""
    builder, refusals, verifier = Builder(module.graph, timeline), list[Refusal](), Verifier()
    views = set(filter(_shares_memory, timeline.nodes))
    for region in regions:
        fusion = region.fusion
        builder.cursor = region.last.next
        try:
            launch = _launch(builder, region, executor, refusals)
            builder.replaced[fusion.out] = fusion.finish(builder, launch)
        except (ValueError, RuntimeError, LookupError) as error:
            raise RefusedError(fusion.contract.name, error) from error
        if verify:
            verifier.insert(builder, region, launch)
        for node in region.followers:
            builder.cursor.prepend(node)
        for old in (fusion.out, *fusion.writers):
            old.replace_all_uses_with(builder.replaced[old])
        for node in reversed(region.members):
            if not node.users and (node in region.interior or node in builder.replaced):
                module.graph.erase_node(node)
    nodes.remove_unused(module.graph)
    _refresh_views(module, views, set(builder.replaced.values()))
    module.graph.lint()
    module.recompile()
    return refusals
