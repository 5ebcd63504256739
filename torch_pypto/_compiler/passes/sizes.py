"""Guards on sizes that Dynamo takes to be free, and that the ops need fixed or equal."""

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..graph import nodes
from ..graph.indices import as_size
from ..graph.nodes import nearest


def _equate(a: int | torch.SymInt, b: int | torch.SymInt) -> None:
    """Dynamo solves no equation with a quotient in it, even one that stands on both sides."""
    if isinstance(gap := a - b, torch.SymInt) and gap.node.hint == 0 and guard_scalar(gap == 0):
        rest = sympy.sympify(as_size(gap))
        if rest.free_symbols:
            gap.node.shape_env._maybe_guard_rel(sympy.Eq(rest, 0))


def _fix_state(windows: Node) -> None:
    """A state that is padded, added to and cut into windows is as large as the weights say."""
    node = windows.all_input_nodes[0]
    for op in ("scatter_add", "pad"):
        if nodes.name(node) != op:
            return
        node = node.all_input_nodes[0]
    for size in nodes.value(node).shape[1:] if node.op == "placeholder" else ():
        guard_scalar(size)


def _equate_candidates(marks: Node) -> None:
    """What a top-k chose is marked in a row with a place for each candidate, and a spare one."""
    _, dim, index, *_ = nodes.arguments(marks).values()
    top = nearest(index, lambda node: nodes.name(node) == "topk")
    if top is not None and nodes.value(marks).dtype == torch.bool:
        scores, _, along, *_ = nodes.arguments(top).values()
        _equate(nodes.value(marks).size(dim), nodes.value(scores).size(along) + 1)


def _equate_columns(masked: Node) -> None:
    """Scores over joined keys are as wide as their joined mask."""
    sides = [
        arg for arg in masked.all_input_nodes if nodes.is_tensor(arg) and nodes.value(arg).ndim
    ]
    if len(sides) == 2 and "cat" in map(nodes.name, sides):
        _equate(*(nodes.value(side).shape[-1] for side in sides))


def _fix_recurrent_states(graph: Graph) -> None:
    """After a convolution, an input that is overwritten whole is as large as the weights say."""
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target = write.all_input_nodes[0]
        while nodes.name(target) == "to":
            target = target.all_input_nodes[0]
        for size in nodes.value(target).shape[1:] if target.op == "placeholder" else ():
            guard_scalar(size)


def guard_sizes(graph: Graph) -> None:
    """Comes before any `nodes.shape`, which remembers the symbols that it saw."""
    if any(nodes.name(node) == "conv1d" for node in graph.nodes):
        _fix_recurrent_states(graph)
    rules = {"unfold": _fix_state, "scatter": _equate_candidates, "add": _equate_columns}
    if any(nodes.name(node) == "unfold" for node in graph.nodes):
        for node in graph.nodes:
            if rule := rules.get(nodes.name(node)):
                rule(node)
