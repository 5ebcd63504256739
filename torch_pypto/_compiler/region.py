"""The nodes that a fusion replaces, and whether one op at their end can stand for them."""

from dataclasses import dataclass

from torch.fx import Node

from .._errors import DeclinedError, Reason
from . import nodes
from .elements import MOVES
from .fusions import Fusion


@dataclass(frozen=True)
class Region:
    """`members` are in graph order. `interior` are what the op computes and does not return."""

    fusion: Fusion
    members: list[Node]
    interior: set[Node]

    @property
    def last(self) -> Node:
        return self.members[-1]


def _members(fusion: Fusion, timeline: nodes.Timeline) -> list[Node]:
    boundary = {*fusion.activations, *fusion.operands}
    first = min(timeline.time[node] for node in fusion.activations)
    found, pending = set[Node](), [fusion.out, *fusion.writers]
    while pending:
        node = pending.pop()
        if node not in found and node not in boundary and node.op == "call_function":
            is_size = not nodes.is_tensor(node) and not isinstance(
                node.meta.get("val"), list | tuple
            )
            foreign_write = nodes.written(node) and node not in fusion.writers
            if timeline.time[node] > first and not is_size and not foreign_write:
                found.add(node)
                pending.extend(node.all_input_nodes)
    return sorted(found, key=timeline.time.__getitem__)


def _interior(fusion: Fusion, members: list[Node]) -> set[Node]:
    """What only moves an activation or a cache is cheap to keep, so it does not count."""
    derived, interior = set(fusion.activations), set[Node]()
    for node in members:
        inputs = node.all_input_nodes
        if any(arg in derived for arg in inputs) and node not in fusion.writers:
            derived.add(node)
            if nodes.name(node) not in MOVES or inputs[0] in interior:
                interior.add(node)
    return interior - {fusion.out}


def _check_order(region: Region, timeline: nodes.Timeline) -> None:
    """The op reads and writes at the region's end, later than the nodes that it replaces."""
    fusion, members = region.fusion, set(region.members)
    inputs = {*fusion.activations, *fusion.operands, *members}
    inputs |= {arg for node in members for arg in node.all_input_nodes}
    read = {nodes.storage(node) for node in inputs} - {None}
    first = min(timeline.time[node] for node in (*region.interior, fusion.out))
    staying = set[Node]()
    for node in reversed(timeline.nodes[first : timeline.time[region.last]]):
        replaced = node is fusion.out or node in fusion.writers
        if node in members and (replaced or all(u in members - staying for u in node.users)):
            continue
        staying.add(node)
        line = nodes.source_line(node)
        if any(nodes.storage(target) in read for target in nodes.written(node)):
            raise DeclinedError(Reason.CACHE, "a tensor is changed while the layer uses it", line)
        if fusion.out in node.all_input_nodes:
            raise DeclinedError(
                Reason.ESCAPE, "the queries are used before the keys are cached", line
            )
        touched = {nodes.storage(arg) for arg in node.all_input_nodes}
        for writer in fusion.writers:
            is_later = timeline.time[node] > timeline.time[writer]
            if is_later and nodes.storage(writer) in touched and not nodes.is_alias(node):
                raise DeclinedError(Reason.CACHE, "the cache is read again within the layer", line)


def enclose(fusion: Fusion, timeline: nodes.Timeline) -> Region:
    members = _members(fusion, timeline)
    region, inside = Region(fusion, members, _interior(fusion, members)), set(members)
    for node in members:
        if node in region.interior and not inside.issuperset(node.users):
            what = nodes.name(node) or node.name
            detail = f"the result of {what} is also used outside {fusion.contract.name}"
            raise DeclinedError(Reason.ESCAPE, detail, nodes.source_line(node))
    _check_order(region, timeline)
    return region
