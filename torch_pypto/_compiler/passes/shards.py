"""Turns a graph over DTensors into one over this rank's own tensors, and collectives."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx


def _is_split(value: Any) -> bool:
    """By name, since importing torch.distributed.tensor takes a second."""
    return type(value).__name__ == "DTensor"


def _is_mesh(value: Any) -> bool:
    return type(value).__name__ == "DeviceMesh"


def are_among(values: Sequence[Any]) -> bool:
    return any(_is_split(value) or _is_mesh(value) for value in values)


def local(values: Sequence[Any]) -> list[Any]:
    """The inputs of a lowered graph."""
    return [x._local_tensor if _is_split(x) else None if _is_mesh(x) else x for x in values]


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _spans(graph: Graph, meshes: dict[Node, Any]) -> Iterator[list[Node]]:
    """Each runs from a node that takes or makes a DTensor until all that it made are used."""
    span, awaited = list[Node](), set[Node]()
    for node in list(graph.nodes):
        tensors = (node, *node.all_input_nodes)
        touches = any(_is_split(_example(each)) or each in meshes for each in tensors)
        if node.op == "placeholder" or not (touches or span):
            continue
        if node.op == "output":
            raise NotImplementedError("it returns a DTensor: return a plain tensor")
        span.append(node)
        awaited.discard(node)
        awaited.update(node.users if _is_split(_example(node)) else ())
        if not awaited:
            yield span
            span = []


def _traced(part: GraphModule, examples: list[Any]) -> GraphModule:
    """DTensors dispatch too late for the retrace, so they are traced here, at their own level."""

    def whole(tensor: Any, like: Any) -> Any:
        if _is_split(like):
            layout = {"shape": like.shape, "stride": like.stride(), "run_check": False}
            return type(like).from_local(tensor, like.device_mesh, like.placements, **layout)
        return like if _is_mesh(like) else tensor

    mode = TracingContext.get().fake_mode
    assert mode is not None
    inputs = [mode.from_tensor(x) if isinstance(x, Tensor) else x for x in local(examples)]
    with mode:
        return make_fx(lambda *args: part(*map(whole, args, examples)))(*inputs)


def _replace(module: GraphModule, span: list[Node], meshes: dict[Node, Any]) -> None:
    graph, part, inside = module.graph, Graph(), set(span)
    reads = dict.fromkeys(arg for node in span for arg in node.all_input_nodes)
    inputs = [arg for arg in reads if arg not in inside]
    results = [node for node in span if not inside.issuperset(node.users)]
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node in span:
        copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([copies[node] for node in results])
    examples = [meshes.get(node, _example(node)) for node in inputs]
    lowered = _traced(GraphModule(module, part), examples)
    for node in (node for node in lowered.graph.nodes if node.op == "get_attr"):
        constant, node.target = getattr(lowered, node.target), f"{span[0].name}_{node.target}"
        setattr(module, node.target, constant)
    given = dict(zip(lowered.graph.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(span[0]):
        made: Any = graph.graph_copy(lowered.graph, given)
    for old, new in zip(results, made, strict=True):
        new.meta["example_value"] = _example(old)
        old.replace_all_uses_with(new)
    for node in reversed(span):
        graph.erase_node(node)


def lower(module: GraphModule, examples: Sequence[Any]) -> None:
    """Changes Dynamo's graph in place, to take `local` inputs."""
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    meshes = {node: example for node, example in inputs if _is_mesh(example)}
    spans = list(_spans(module.graph, meshes))
    weights = [each for each in spans if [node.target for node in each] == ["to_local"]]
    for span in spans:
        if span not in weights:
            _replace(module, span, meshes)
    for (node,) in weights:
        node.replace_all_uses_with(node.all_input_nodes[0])
        module.graph.erase_node(node)
