"""Makes the sizes within a computation in chunks plain numbers."""

import operator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._sympy.functions import Mod, PythonMod


def _fills_a_chunk(node: Node) -> bool:
    if getattr(node.target, "__name__", "") != "pad" or len(node.args) < 2:
        return False
    amounts = node.args[1]
    last = amounts[-1] if isinstance(amounts, list | tuple) and amounts else None
    amount = last.meta.get("example_value") if isinstance(last, Node) else None
    return isinstance(amount, torch.SymInt) and amount.node.expr.has(Mod, PythonMod)


def fix_padded_lengths(module: GraphModule) -> None:
    """Changes Dynamo's graph in place, to pad up to a length rather than by a remainder.

    Dynamo has unrolled the loop over chunks, so it has guarded their number already. But it keeps
    each size as a quotient of remainders, which is slow to trace and equal to nothing else.
    """
    graph = module.graph
    if not any(getattr(n.target, "__name__", "") == "linalg_solve_triangular" for n in graph.nodes):
        return
    for node in list(filter(_fills_a_chunk, graph.nodes)):
        x, (*others, _) = node.all_input_nodes[0], node.args[1]
        if others[-1] != 0:
            continue
        dim = -(len(others) + 1) // 2
        length = node.meta["example_value"].shape[dim]
        with graph.inserting_before(node):
            size = graph.call_method("size", (x, dim))
            rest = graph.call_function(operator.sub, (guard_scalar(length), size))
        node.update_arg(1, (*others, rest))
    module.recompile()
