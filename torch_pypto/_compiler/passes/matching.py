"""Collects the fusions that each family finds in a graph, and the reasons for what is left."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from torch.fx import Node

from ..._ops.checks import MODEL_DTYPES
from ..._runtime.errors import DeclinedError, Reason, Refusal
from ..graph import nodes
from ..graph.elements import Tracer
from .region import Fusion, Region, enclose

_HEAVY = ("linear", "quantized_linear", "quantized_experts", "addmm", "_grouped_mm")


def is_fusable(node: Node) -> bool:
    return nodes.is_tensor(node) and nodes.value(node).dtype in MODEL_DTYPES


class Matcher:
    """`refused` has the ops that have turned out not to take this graph's calls, and why."""

    def __init__(self, timeline: nodes.Timeline, refused: Mapping[str, str]) -> None:
        self.timeline, self._refused = timeline, refused
        self.regions: list[Region] = []
        self.refusals: list[Refusal] = []
        self._taken: set[Node] = set()

    def run(self, match: Callable[["Matcher"], None]) -> None:
        match(self)
        self._explain_the_rest()
        self.regions.sort(key=lambda region: self.timeline.time[region.last])

    def is_free(self, node: Node) -> bool:
        return node not in self._taken

    def free(self, wanted: Callable[[Node], bool]) -> Iterator[Node]:
        """In order, the `wanted` nodes that no fusion has taken by the time their turn comes."""
        return (node for node in self.timeline.nodes if self.is_free(node) and wanted(node))

    def tracer(self, node: Node) -> Tracer:
        return Tracer(self.timeline, node, nodes.value(node).dtype)

    @contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """Within it, declining records the reason and ends the block."""
        try:
            yield
        except DeclinedError as declined:
            refusal = declined.refusal
            self.refusals.append(replace(refusal, source=refusal.source or nodes.source_line(node)))

    def take(self, fusion: Fusion | None) -> None:
        if fusion is not None:
            if (why := self._refused.get(fusion.contract.name)) is not None:
                raise DeclinedError(Reason.PATTERN, why)
            region = enclose(fusion, self.timeline)
            self.regions.append(region)
            self._taken |= region.replaced

    def settle(self, node: Node) -> None:
        """The node stays in the graph, and later families are not to begin at it."""
        self._taken.add(node)

    def _explain_the_rest(self) -> None:
        left = next(self.free(lambda node: nodes.name(node) in _HEAVY), None)
        if left and not self.refusals:
            detail = "a projection is not part of a decoder layer or an LM head that is recognised"
            self.refusals.append(Refusal(Reason.PATTERN, detail, nodes.source_line(left)))
