"""Turns `torch.vmap` into plain ops. Some models build their masks with it.

A trace from before dispatch sees the batched tensors inside, and loses where they came from.
"""

from collections.abc import Iterator
from operator import getitem

from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

_DEPTHS = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}


def _spans(graph: Graph) -> Iterator[list[Node]]:
    """The nodes of each outermost vmap."""
    depth, span = 0, []
    for node in graph.nodes:
        change = _DEPTHS.get(getattr(node.target, "__name__", ""), 0)
        if depth or change:
            span.append(node)
        depth += change
        if span and not depth:
            yield span
            span = []


def unbatch(module: GraphModule) -> None:
    """Changes a graph of Dynamo's in place."""
    for span in list(_spans(module.graph)):
        inputs = [*dict.fromkeys(n for node in span for n in node.all_input_nodes if n not in span)]
        results = [node for node in span if any(user not in span for user in node.users)]
        part = Graph()
        copies = {node: part.placeholder(node.name) for node in inputs}
        for node in span:
            copies[node] = part.node_copy(node, copies.__getitem__)
        part.output([copies[node] for node in results])

        examples = [node.meta["example_value"] for node in inputs]
        with next(x.fake_mode for x in examples if isinstance(x, FakeTensor)):
            module.add_module(span[0].name, make_fx(GraphModule(module, part))(*examples))
        with module.graph.inserting_before(span[0]):
            call = module.graph.call_module(span[0].name, tuple(inputs))
            for i, node in enumerate(results):
                result = module.graph.call_function(getitem, (call, i))
                node.replace_all_uses_with(result, propagate_meta=True)
        for node in reversed(span):
            module.graph.erase_node(node)
