"""`verify=True`: the first time a fused op runs, the nodes that it replaced run beside it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..._ops.contract import Arguments, Contract
from ..._ops.selection import margins
from ..._ops.tolerance import INT8_TOLERANCE, TOLERANCE, error, least_margin
from ..._runtime.errors import FusionError
from ..graph import nodes
from ..graph.builder import Builder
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
    grown = [write.writer for write in region.fusion.writes if write.writer and write.grows]
    graph.output([copies[node] for node in (region.fusion.out, *grown)])
    return GraphModule(torch.nn.Module(), graph), inputs


def _settled(contract: Contract, args: Arguments) -> Tensor:
    """The tokens that see some position, and whose choices are not near a tie."""
    call = contract.bind(args)
    vars(call).update({n: t.clone() for n, t in call.tensors().items() if n in contract.written})
    with margins(len(args[0])) as margin:
        contract.reference(call)
    settled = (margin > 2 * _ALLOWANCE * least_margin(contract, call)).to(args[0].device)
    return settled if call.index_mask is None else settled & call.index_mask.isfinite().any(1)


class _Comparison:
    def __init__(self, original: GraphModule, contract: Contract, what: str) -> None:
        self.original, self.contract, self.what, self.passed = original, contract, what, False

    def _by_token(self, out: Tensor, tokens: int) -> Tensor:
        is_heads_first = self.contract.result.axes.endswith("q_width")
        return (out.transpose(1, 2) if is_heads_first else out).reshape(tokens, -1, out.shape[-1])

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
        args: Arguments,
    ) -> None:
        weights = self.contract.bind(args).weights().values()
        is_decided, has_int8 = True, any(each.format.quantizes_inputs for each in weights)
        for want, got, rows in zip(expected or (), actual, valid, strict=False):
            if rows is not None:
                want, got = (x.reshape(*rows.shape, -1)[rows] for x in (want, got))
            limit = _ALLOWANCE * max(TOLERANCE.get(each.dtype, 0) for each in actual)
            limit = max(limit, 2 * INT8_TOLERANCE) if has_int8 else limit
            if (found := error(got, want)) > limit and got is actual[0]:
                settled = _settled(self.contract, args)
                want, got = (self._by_token(x, len(settled))[settled] for x in (want, got))
                found, is_decided = error(got, want), bool(settled.any())
            if found > limit:
                raise FusionError(
                    f"verify: {self.what} differs from the nodes that it replaced by {found:.3g}, "
                    f"where {limit:.3g} is allowed"
                )
        self.passed = is_decided


@torch.fx.node.has_side_effect
def expect(comparison: _Comparison, inputs: Sequence[Any], caches: Sequence[Tensor]) -> Any:
    return comparison.expect(inputs, caches)


@torch.fx.node.has_side_effect
def compare(comparison: _Comparison, expected: Any, *results: Any) -> None:
    comparison.compare(expected, *results)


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
        setattr(graph.owning_module, name, _Comparison(original, fusion.contract, what))
        writes = [write for write in fusion.writes if write.writer is not None]
        stored = [builder.replaced[w.writer] for w in writes if w.writer and not w.grows]
        with graph.inserting_before(launch):
            comparison = graph.create_node("get_attr", name)
            expected = graph.call_function(expect, (comparison, inputs, stored))
        results = [fusion.out, *sorted(fusion.writers, key=lambda node: bool(nodes.written(node)))]
        actual = [builder.replaced[node] for node in results]
        valid = [fusion.valid[node](builder) if node in fusion.valid else None for node in results]
        with graph.inserting_before(builder.cursor):
            graph.call_function(compare, (comparison, expected, actual, valid, launch.args))
