"""`verify=True`: the first time a fused op runs, the nodes that it replaced run beside it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from .._contracts.tolerance import INT8_TOLERANCE, TOLERANCE, error
from .._errors import FusionError
from .._executors.host_queue import flush
from . import nodes
from .builder import Builder
from .region import Region

# The replaced nodes round after every step, which adds their own error to the op's.
_ALLOWANCE = 4


def _extract(region: Region) -> tuple[GraphModule, list[Node]]:
    """The region as a function of the nodes that it reads, which returns `out` and the caches."""
    graph, inside = Graph(), set(region.members)
    reads = (arg for node in region.members for arg in node.all_input_nodes)
    inputs = [arg for arg in dict.fromkeys(reads) if arg not in inside]
    copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}
    for node in region.members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if nodes.name(node) == "int8_linear":
            graph.call_function(flush)  # a decode step queues its ops
    grown = [write.writer for write in region.fusion.writes if write.writer and write.grows]
    graph.output([copies[node] for node in (region.fusion.out, *grown)])
    return GraphModule(torch.nn.Module(), graph), inputs


class _Comparison:
    def __init__(self, original: GraphModule, what: str) -> None:
        self.original, self.what, self.passed = original, what, False
        self.has_int8 = any(nodes.name(node) == "int8_linear" for node in original.graph.nodes)

    def expect(self, inputs: Sequence[Any], caches: Sequence[Tensor]) -> list[Tensor] | None:
        """Leaves the caches as they were."""
        if self.passed:
            return None
        before = [cache.clone() for cache in caches]
        expected = [*self.original(*inputs), *(cache.clone() for cache in caches)]
        for cache, saved in zip(caches, before, strict=True):
            cache.copy_(saved)
        return expected

    def compare(
        self,
        expected: list[Tensor] | None,
        actual: Sequence[Tensor],
        valid: Sequence[Tensor | None],
    ) -> None:
        for want, got, rows in zip(expected or (), actual, valid, strict=False):
            if rows is not None:
                want, got = (x.reshape(*rows.shape, -1)[rows] for x in (want, got))
            limit = _ALLOWANCE * max(TOLERANCE.get(each.dtype, 0) for each in actual)
            limit = max(limit, 2 * INT8_TOLERANCE) if self.has_int8 else limit
            if (found := error(got, want)) > limit:
                raise FusionError(
                    f"verify: {self.what} differs from the nodes that it replaced by {found:.3g}, "
                    f"where {limit:.3g} is allowed"
                )
        self.passed = True


@torch.fx.node.has_side_effect
def expect(comparison: _Comparison, inputs: Sequence[Any], caches: Sequence[Tensor]) -> Any:
    return comparison.expect(inputs, caches)


@torch.fx.node.has_side_effect
def compare(comparison: _Comparison, expected: Any, actual: Sequence[Tensor], valid: Any) -> None:
    comparison.compare(expected, actual, valid)


def _form(region: Region) -> Hashable:
    """Equal for layers that differ only in their tensors."""
    order = {node: i for i, node in enumerate(region.members)}

    def describe(arg: Node) -> Any:
        return order.get(arg, nodes.shape(arg) if nodes.is_tensor(arg) else None)

    return str([(n.target, torch.fx.map_arg((n.args, n.kwargs), describe)) for n in region.members])


class Verifier:
    def __init__(self) -> None:
        self._seen: set[Hashable] = set()

    def insert(self, builder: Builder, region: Region, launch: Node) -> None:
        if (form := _form(region)) in self._seen:
            return
        self._seen.add(form)
        fusion, graph = region.fusion, builder.graph
        original, inputs = _extract(region)
        name = f"comparison_{len(self._seen)}"
        what = f"{fusion.contract.name} for {nodes.source_line(fusion.out) or 'a layer'}"
        setattr(graph.owning_module, name, _Comparison(original, what))
        writes = [write for write in fusion.writes if write.writer is not None]
        stored = [builder.replaced[w.writer] for w in writes if w.writer and not w.grows]
        with graph.inserting_before(launch):
            comparison = graph.create_node("get_attr", name)
            expected = graph.call_function(expect, (comparison, inputs, stored))
        results = [fusion.out, *sorted(fusion.writers, key=lambda node: bool(nodes.written(node)))]
        actual = [builder.replaced[node] for node in results]
        valid = [fusion.valid[node](builder) if node in fusion.valid else None for node in results]
        with graph.inserting_before(builder.cursor):
            graph.call_function(compare, (comparison, expected, actual, valid))
