"""The nodes that a fusion replaces, and whether one op at their end can stand for them."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from torch.fx import Node

from ..._ops.contract import Contract
from ..._ops.operands import Operands
from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.builder import Builder
from ..graph.elements import MOVES
from ..patterns.cache import CacheWrite

_PASSING_ON = (*MOVES, "index", "index_copy_", "index_put_", "copy_")
_CHANGED = "a tensor is changed while the layer uses it"


@dataclass(frozen=True)
class Fusion:
    """`out` and the cache writes are computed from `activations`, with `operands` alongside."""

    contract: Contract
    out: Node
    activations: list[Node]
    operands: list[Node]
    arguments: Callable[[Builder], Operands[Node]]
    finish: Callable[[Builder, Node], Node]  # from the op's result to a stand-in for `out`
    writes: list[CacheWrite] = field(default_factory=list)
    # For a writer that also stores rows which nothing reads: a mask of the rows that count.
    valid: dict[Node, Callable[[Builder], Node]] = field(default_factory=dict)
    # Other ops work out this node, or what it is made from, for themselves too.
    shared: Node | None = None

    @property
    def writers(self) -> list[Node]:
        return [write.writer for write in self.writes if write.writer is not None]


@dataclass(frozen=True)
class Region:
    """`members` are in graph order. `interior` are what the op computes and does not return.

    `followers` lie among the members, and must move to after the op. `shared` are computed by the
    op too, and stay in the graph for as long as anything else reads them.
    """

    fusion: Fusion
    members: list[Node]
    interior: set[Node]
    followers: list[Node]
    shared: set[Node]

    @property
    def last(self) -> Node:
        return self.members[-1]

    @property
    def replaced(self) -> set[Node]:
        return self.interior | self.shared | _replaced(self.fusion, self.members)


def _members(fusion: Fusion, timeline: nodes.Timeline, *ends: Node) -> list[Node]:
    boundary = {*fusion.activations, *fusion.operands}
    first = min(timeline.time[node] for node in fusion.activations)
    found, pending = set[Node](), list(ends)
    while pending:
        node = pending.pop()
        if node not in found and node not in boundary and node.op == "call_function":
            is_size = not nodes.is_tensor(node) and not isinstance(
                node.meta.get("val"), list | tuple
            )
            copies_cache = nodes.name(node) == "copy_" and node.args[1] in fusion.writers
            foreign_write = nodes.written(node) and node not in fusion.writers and not copies_cache
            if timeline.time[node] > first and not is_size and not foreign_write:
                found.add(node)
                pending.extend(node.all_input_nodes)
    return sorted(found, key=timeline.time.__getitem__)


def _interior(fusion: Fusion, members: list[Node], shared: Container[Node] = ()) -> set[Node]:
    """What only moves an activation or a cache is cheap to keep, so it does not count."""
    derived, interior = set(fusion.activations), set[Node]()
    for node in members:
        inputs = node.all_input_nodes
        if any(arg in derived for arg in inputs) and node not in fusion.writers:
            derived.add(node)
            if node not in shared and (nodes.name(node) not in MOVES or inputs[0] in interior):
                interior.add(node)
    return interior - {fusion.out}


def _replaced(fusion: Fusion, members: list[Node]) -> set[Node]:
    """The members that nothing will need once the op has run."""
    gone = {fusion.out, *fusion.writers}
    for node in reversed(members):
        if gone.issuperset(node.users) and not nodes.written(node):
            gone.add(node)
    return gone


def _memory(tensors: Iterable[Node]) -> set[int | None]:
    return set(map(nodes.storage, tensors)) - {None}


def _start(fusion: Fusion, members: list[Node], timeline: nodes.Timeline) -> int:
    """When the graph first computes from an activation, of all that the op computes.

    Elements are followed through `copy_`, so that may be behind one, which is no member.
    """
    boundary = {*fusion.activations, *fusion.operands}
    first = min(timeline.time[node] for node in fusion.activations)
    found, pending = set[Node](), list(members)
    while pending:
        node = pending.pop()
        if node not in found and node not in boundary and timeline.time[node] > first:
            found.add(node)
            is_copy = nodes.name(node) == "copy_"
            inputs = node.all_input_nodes[-1:] if is_copy else node.all_input_nodes
            is_foreign = nodes.written(node) and node not in fusion.writers and not is_copy
            pending.extend(() if is_foreign else inputs)
    ordered = sorted(found, key=timeline.time.__getitem__)
    computed = (node for node in _interior(fusion, ordered) if not nodes.written(node))
    return min(timeline.time[node] for node in (*computed, fusion.out))


def _followers(fusion: Fusion, members: list[Node], timeline: nodes.Timeline) -> list[Node]:
    """The op reads and writes at the region's end, later than the nodes that it replaces.

    So what passes its writes on must follow it, and nothing else may mind the new order.
    """
    gone, inputs = _replaced(fusion, members), {*fusion.activations, *fusion.operands}
    inputs |= {arg for node in members for arg in node.all_input_nodes} - set(members)
    read, followers = _memory([*inputs, *members]), list[Node]()
    stored, held, overwritten = _memory([]), _memory([]), _memory([])
    late, copies = set[Node](), set[Node]()  # elements were followed through `copies`
    first = _start(fusion, members, timeline)
    for node in timeline.nodes[first : timeline.time[members[-1]] + 1]:
        args, line = node.all_input_nodes, nodes.source_line(node)
        touched, writes = _memory(args), _memory(nodes.written(node))
        if copies.intersection(args) or (writes and node not in gone and node in members):
            copies.add(node)
        if node in gone:
            if writes & held or _memory(set(args) - copies) & overwritten:
                raise DeclinedError(Reason.CACHE, _CHANGED, line)
            if node in fusion.writers:
                late.add(node)
                stored |= _memory([node])
        elif fusion.out in args:
            detail = "the queries are used before the keys are cached"
            raise DeclinedError(Reason.ESCAPE, detail, line)
        elif late.intersection(args) or touched & (stored | overwritten):
            is_cheap = nodes.name(node) in _PASSING_ON or not nodes.is_tensor(node)
            if node in inputs or not is_cheap:
                raise DeclinedError(Reason.CACHE, "the cache is read again within the layer", line)
            followers.append(node)
            late.add(node)
            held |= set() if nodes.is_alias(node) else touched
            overwritten |= writes
        elif writes & (read | held):
            raise DeclinedError(Reason.CACHE, _CHANGED, line)
    return followers


def enclose(fusion: Fusion, timeline: nodes.Timeline) -> Region:
    members = _members(fusion, timeline, fusion.out, *fusion.writers)
    shared = set(_members(fusion, timeline, fusion.shared) if fusion.shared else ())
    interior, inside = _interior(fusion, members, shared), set(members)
    for node in members:
        if node in interior and not inside.issuperset(node.users):
            what = nodes.name(node) or node.name
            detail = f"the result of {what} is also used outside {fusion.contract.name}"
            raise DeclinedError(Reason.ESCAPE, detail, nodes.source_line(node))
    return Region(fusion, members, interior, _followers(fusion, members, timeline), shared)
