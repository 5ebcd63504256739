"""Replaces each matched region with its op."""

import torch
from torch.fx import GraphModule, Node

from .._errors import Refusal
from .._executors.choice import choose
from . import nodes
from .builder import Builder
from .region import Region
from .verify import Verifier


def _remove_unused(module: GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        is_ours = getattr(node.target, "__module__", "").startswith("torch_pypto")
        is_pure = not node.is_impure() and (nodes.name(node) or is_ours)
        if node.op == "call_function" and not node.users and is_pure and not nodes.written(node):
            module.graph.erase_node(node)


def _launch(builder: Builder, region: Region, executor: str, refusals: list[Refusal]) -> Node:
    contract = region.fusion.contract
    named = region.fusion.arguments(builder) | {"executor": executor}
    fakes = torch.fx.map_arg(contract.positional(named), lambda node: node.meta["val"])
    named["executor"], refusal = choose(contract, contract.bind(fakes))
    refusals.extend([refusal] if refusal else [])
    args = list(contract.positional(named))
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
    for region in regions:
        fusion = region.fusion
        builder.cursor = region.last.next
        launch = _launch(builder, region, executor, refusals)
        builder.replaced[fusion.out] = fusion.finish(builder, launch)
        if verify:
            verifier.insert(builder, region, launch)
        for old in (fusion.out, *fusion.writers):
            old.replace_all_uses_with(builder.replaced[old])
        for node in reversed(region.members):
            if not node.users and (node in region.interior or node in builder.replaced):
                module.graph.erase_node(node)
    _remove_unused(module)
    module.graph.lint()
    module.recompile()
    return refusals
