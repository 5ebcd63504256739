"""From Dynamo's graph to a canonical ATen graph, before functionalisation.

At that level `linear`, attention and in-place writes survive, and Python's spellings are gone.
After functionalisation every cache write would be a copy of the cache.
"""

import copy
import operator
import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.fx.traceback import preserve_node_meta
from torch.utils import _pytree as pytree

from ..graph import nodes
from ..graph.builder import Builder, aten
from ..graph.indices import as_size
from ..patterns.collectives import merge_gathers, merge_sums
from . import shards
from .chunks import fix_padded_lengths
from .copies import remove_copies, stack_filled
from .sizes import guard_sizes
from .vmaps import unbatch

_DERIVATIVES = ("_jvp_increment_nesting", "_grad_increment_nesting", "_make_dual", "_unpack_dual")
_TABLES = ("cos", "sin", "complex", "polar", "index")


def _with_constant_floats(module: GraphModule) -> GraphModule:
    """Dynamo passes a float that it has seen change as a tensor. The ops need eps as a number."""
    graph = copy.deepcopy(module.graph)
    for node in graph.find_nodes(op="call_method", target="item"):
        example = node.meta.get("example_value")
        if isinstance(example, torch.SymFloat) and example.node.has_hint():
            constant = guard_scalar(example)
            for user in list(node.users):
                user.args, user.kwargs = torch.fx.map_arg(
                    (user.args, user.kwargs),
                    lambda n: constant if n is node else n,  # noqa: B023
                )
            graph.erase_node(node)
    return GraphModule(module, graph)


def _show_data(module: GraphModule) -> None:
    """`x.data` is no op, so retracing would take it for a tensor that is unrelated to `x`."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") == "_get_data_attr":
            node.target = torch.detach


def _check_derivatives(module: GraphModule) -> None:
    """Retracing would drop their tangents."""
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", "") in _DERIVATIVES:
            raise NotImplementedError("it takes derivatives")


def _check_nothing_escaped(module: GraphModule) -> None:
    """What a call makes without the dispatcher becomes a constant that has no values."""
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(operator.attrgetter(node.target)(module), FakeTensor):
            raise NotImplementedError("it makes a tensor by a call that is not an operator")


def _remove_private_writes(module: GraphModule) -> None:
    """`x += y` becomes `x + y` where nothing can see the old `x` afterwards."""
    time = {node: i for i, node in enumerate(module.graph.nodes)}
    sharing: dict[int | None, list[Node]] = defaultdict(list)
    for node in module.graph.nodes:
        op, aliases = nodes.name(node), sharing[nodes.storage(node)]
        if op.endswith("_") and op[:-1] in nodes.OUT_OF_PLACE:
            like = nodes.value(node)
            private = all(alias.op == "call_function" for alias in aliases)
            unseen = all(time[user] <= time[node] for alias in aliases for user in alias.users)
            indexes = like.is_floating_point() or op == "scatter_"
            same_type = all(
                nodes.value(arg).dtype in (like.dtype, torch.bool, indexes and torch.int64)
                for arg in filter(nodes.is_tensor, node.all_input_nodes)
            )
            # A cache that the graph itself makes is still written in place.
            is_cache = op == "index_copy_" and node.args[1] != 0
            if private and unseen and same_type and like.is_contiguous() and not is_cache:
                node.target = getattr(getattr(torch.ops.aten, op[:-1]), node.target._overloadname)
        aliases.append(node)


def _detach_zeros(module: GraphModule) -> None:
    """`x.new_zeros` reads nothing of `x`, and must not count as a use of it."""
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.new_zeros.default
    ):
        like = nodes.value(node)
        node.target, node.args = torch.ops.aten.zeros.default, node.args[1:]
        node.kwargs = {"dtype": like.dtype, "device": like.device}


def _detach_copied_zeros(module: GraphModule) -> None:
    """The same for `zeros_like(x).copy_(x)`, which is how a cache gets its first state."""
    builder = Builder(module.graph, nodes.Timeline(module.graph))
    for node in module.graph.find_nodes(op="call_function", target=aten.zeros_like.default):
        like, builder.cursor = nodes.value(node), node
        if like.is_contiguous() and [nodes.name(user) for user in node.users] == ["copy_"]:
            node.target, node.args = aten.zeros.default, ([*map(builder.size, nodes.shape(node))],)
            node.kwargs = {"dtype": like.dtype, "device": like.device}


def _remove_identities(module: GraphModule) -> None:
    """Tracing takes such a node for its argument from then on, which hides equal uses of that."""
    for node in module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.atleast_2d.default
    ):
        if nodes.shape(node) == nodes.shape(source := node.all_input_nodes[0]):
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)


def _is_table(node: Node) -> bool:
    if not nodes.name(node) or node.is_impure() or "empty" in nodes.name(node):
        return False
    if node.meta.get("unbacked_bindings"):  # its size is a symbol of its own
        return False
    results = pytree.tree_leaves(node.meta.get("val"))
    whole = (isinstance(x, Tensor) and not x.is_floating_point() for x in results)
    return nodes.name(node) in _TABLES or all(whole)


def _merge_tables(module: GraphModule) -> None:
    """Keeps one of equal RoPE tables, masks and indices, which models work out again and again."""
    timeline, first = nodes.Timeline(module.graph), dict[Any, Node]()
    returned = set(map(nodes.storage, timeline.nodes[-1].all_input_nodes))
    for node in timeline.nodes:
        if not _is_table(node) or nodes.storage(node) in returned:
            continue
        if not any(map(timeline.writes, (node, *node.all_input_nodes))):
            # As text, since 1, 1.0 and True are equal and give results of different dtypes.
            known = first.setdefault((node.target, str((node.args, node.kwargs))), node)
            if known is not node:
                node.replace_all_uses_with(known)
                module.graph.erase_node(node)


def _equate(*sizes: int | torch.SymInt) -> None:
    for a, b in pairwise(size for size in sizes if as_size(size) != 1):
        guard_scalar(a == b)


def _equate_caches(inputs: Sequence[Any], examples: Sequence[Any]) -> None:
    """Guards that four-dimensional inputs of one shape stay so, as the layers' caches do.

    Dynamo gives each its own symbols, which slows tracing and keeps layers from sharing lengths.
    """
    first: dict[Any, Tensor] = {}
    for fake, example in zip(inputs, examples, strict=True):
        if isinstance(fake, Tensor) and fake.dim() == 4 and fake.is_floating_point():
            like = first.setdefault(tuple(map(as_size, example.shape)), fake)
            for a, b in zip(like.shape, fake.shape, strict=True):
                if isinstance(a, torch.SymInt) and isinstance(b, torch.SymInt):
                    _equate(a, b)


def _equate_sizes(module: GraphModule) -> None:
    """Guards on sizes that an op needs to be equal, which its fake kernel leaves as two."""
    for node in module.graph.nodes:
        if nodes.name(node) == "scaled_dot_product_attention":
            named = nodes.arguments(node)
            q, k, v = (nodes.value(named[name]).shape for name in ("query", "key", "value"))
            mask = (
                1,
                1,
                1,
                1,
                *(nodes.value(named["attn_mask"]).shape if named["attn_mask"] else ()),
            )
            _equate(k[-2], v[-2], mask[-1])
            _equate(q[-2], mask[-2])
            if len(q) == len(k) == len(v) == 4:
                _equate(q[0], k[0], v[0], mask[-4])
        elif nodes.name(node) == "index_copy_":
            cache, dim, index, new = nodes.arguments(node).values()
            wanted = [*nodes.value(cache).shape]
            if wanted:
                wanted[dim] = nodes.value(index).numel()
            for pair in zip(wanted, nodes.value(new).shape, strict=False):
                _equate(*pair)


def _hoist_sizes(module: GraphModule) -> None:
    """Takes each size from its first source, so that asking for it keeps no tensor alive."""
    first, builder = dict[Any, Any](), Builder(module.graph, nodes.Timeline(module.graph))
    for node in list(module.graph.nodes):
        if isinstance(node.meta.get("val"), torch.SymInt):
            size, builder.cursor = nodes.integer(node), node
            if nodes.name(node) == "sym_size" and size not in first and builder.is_given(size):
                first[size] = builder.size(size)
            known = first.setdefault(size, node)
            if known is not node and node.op != "placeholder":
                node.replace_all_uses_with(known)
                module.graph.erase_node(node)


def retrace(module: GraphModule, example_inputs: Sequence[Any]) -> GraphModule:
    mode = TracingContext.get().fake_mode
    assert mode is not None
    inputs = [mode.from_tensor(x) if isinstance(x, Tensor) else x for x in example_inputs]
    _equate_caches(inputs, example_inputs)
    plain = _with_constant_floats(module)
    _check_derivatives(plain)
    _show_data(plain)
    unbatch(plain)
    fix_padded_lengths(plain)
    if shards.are_among(example_inputs):
        shards.lower(plain, example_inputs)
        inputs, example_inputs = shards.local(inputs), shards.local(example_inputs)
    interpreter = Interpreter(plain)
    with mode, preserve_node_meta():
        traced = make_fx(lambda *args: interpreter.run(*args), pre_dispatch=True)(*inputs)
    for node, example in zip(traced.graph.nodes, example_inputs, strict=False):
        if isinstance(example, Tensor):
            node.meta["example"] = weakref.ref(example)
    _check_nothing_escaped(traced)
    _remove_private_writes(traced)
    remove_copies(traced.graph)
    nodes.remove_unused(traced.graph)  # an unused result would count as a use of its inputs
    merge_sums(traced.graph)
    _detach_zeros(traced)
    guard_sizes(traced.graph)
    _equate_sizes(traced)
    _hoist_sizes(traced)
    stack_filled(traced.graph)
    _detach_copied_zeros(traced)
    merge_gathers(traced.graph)
    _remove_identities(traced)
    _merge_tables(traced)
    return traced
