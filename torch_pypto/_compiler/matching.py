"""Finds the largest fusions in a graph, and the reasons for what is left."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from torch.fx import Node

from .._contracts.checks import MODEL_DTYPES
from .._errors import DeclinedError, Reason, Refusal
from . import fusions, nodes, stages
from .attention import Attention, attention, behind_moves, is_attention, shared_mask
from .elements import Tracer
from .primitives import is_projection
from .region import Region, enclose

_HEAVY = ("linear", "int8_linear", "addmm", "_grouped_mm")


class Matcher:
    def __init__(self, timeline: nodes.Timeline) -> None:
        self.timeline = timeline
        self.regions: list[Region] = []
        self.refusals: list[Refusal] = []
        self._taken: set[Node] = set()
        self._backs: dict[Node, stages.Back] = {}

    def run(self) -> None:
        everything = self.timeline.nodes
        for node in (n for n in everything if nodes.name(n) == "add" and self._fusable(n)):
            with self._attempt(node):
                if back := stages.back(self._tracer(node), node):
                    self._backs[node] = back
        after = {behind_moves(back.o.x.node): node for node, back in self._backs.items()}
        for node in filter(is_attention, everything):
            with self._attempt(node):
                if not self._fusable(node):
                    raise DeclinedError(Reason.DTYPE, f"no op takes {nodes.value(node).dtype}")
                self._layer_or_stages(node, after.get(node))
        for node, back in self._backs.items():
            if node not in self._taken:
                with self._attempt(node):
                    self._take(fusions.output_mlp(back))
        for node in filter(is_projection, everything):
            if node not in self._taken and self._fusable(node):
                self._head(node)
        self._explain_the_rest()
        self.regions.sort(key=lambda region: self.timeline.time[region.last])

    @staticmethod
    def _fusable(node: Node) -> bool:
        return nodes.is_tensor(node) and nodes.value(node).dtype in MODEL_DTYPES

    def _tracer(self, node: Node) -> Tracer:
        return Tracer(self.timeline, node, nodes.value(node).dtype)

    @contextmanager
    def _attempt(self, node: Node) -> Iterator[None]:
        try:
            yield
        except DeclinedError as declined:
            refusal = declined.refusal
            self.refusals.append(replace(refusal, source=refusal.source or nodes.source_line(node)))

    def _take(self, fusion: fusions.Fusion | None) -> None:
        if fusion is not None:
            region = enclose(fusion, self.timeline)
            self.regions.append(region)
            self._taken |= region.interior | {fusion.out}

    def _layer_or_stages(self, node: Node, end: Node | None) -> None:
        tracer = self._tracer(node)
        found, front = attention(tracer, node), None
        with self._attempt(node):
            front = stages.front(tracer, found)
            if end is not None:
                return self._take(self._layer(front, found, end))
        with self._attempt(node):
            self._take(fusions.qkv_rope_cache(front, found) if front else None)
        # A write that is about to move into an op must stay attention's input.
        writers = {front.keys.writer, front.values.writer} if front else set()
        keys, values = (
            tracer.source(e, lambda e: e.node in writers) for e in (found.keys, found.values)
        )
        self._take(fusions.paged_attention(found, keys, values, shared_mask(tracer, found)))

    def _layer(self, front: stages.Front, found: Attention, end: Node) -> fusions.Fusion:
        mask, tracer = shared_mask(self._tracer(found.out.node), found), self._tracer(end)
        back = stages.back(tracer, end, found.axes.rows)
        if back is None or not stages.joins(tracer, front, found, back):
            detail = "attention and the MLP do not share one residual stream and one eps"
            raise DeclinedError(Reason.PATTERN, detail, nodes.source_line(end))
        return fusions.whole_layer(front, found, mask, back)

    def _head(self, node: Node) -> None:
        # An int8 projection takes a matrix. Only the view after it has the norm's axes.
        views = [user for user in node.users if nodes.name(user) == "view"]
        out = views[0] if nodes.name(node) == "int8_linear" and views else node
        head = stages.head(self._tracer(out), out)
        if head is None:
            return
        # A norm that feeds several projections is the start of a block that did not fuse.
        projections = filter(is_projection, self.timeline.nodes)
        inputs = [behind_moves(each.all_input_nodes[0]) for each in projections]
        siblings = inputs.count(behind_moves(node.all_input_nodes[0]))
        with suppress(DeclinedError) if siblings > 1 else self._attempt(node):
            self._take(fusions.lm_head(head))

    def _explain_the_rest(self) -> None:
        left = [n for n in self.timeline.nodes if nodes.name(n) in _HEAVY and n not in self._taken]
        if left and not self.refusals:
            detail = "a projection is not part of a decoder layer or an LM head that is recognised"
            self.refusals.append(Refusal(Reason.PATTERN, detail, nodes.source_line(left[0])))
