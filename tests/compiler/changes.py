"""A graph with one node changed computes what the changed graph does, fused or not.

Tracing is slow, so one traced graph is changed many times.
"""

import copy
from itertools import compress

import torch
from torch.fx import GraphModule, Node

from torch_pypto._compiler import backend
from torch_pypto._compiler.graph import nodes
from torch_pypto._compiler.passes.replaying import launches
from torch_pypto._ops.tolerance import error

aten = torch.ops.aten
LOOKALIKES = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.sub.Tensor: aten.add.Tensor,
    aten.mul.Tensor: aten.add.Tensor,
    aten.div.Tensor: aten.mul.Tensor,
    aten.neg.default: aten.clone.default,
    aten.sigmoid.default: aten.tanh.default,
    aten.silu.default: aten.gelu.default,
    aten.exp.default: aten.exp2.default,
    aten.softplus.default: aten.relu.default,
    aten.cumsum.default: aten.cumprod.default,
    aten.triu.default: aten.tril.default,
    aten.relu.default: aten.abs.default,
    aten.rsqrt.default: aten.sqrt.default,
    aten.square.default: aten.abs.default,
    aten.cos.default: aten.sin.default,
    aten.sum.dim_IntList: aten.mean.dim,
    aten.mean.dim: aten.sum.dim_IntList,
    aten.bitwise_not.default: aten.clone.default,
    aten.lt.Tensor: aten.le.Tensor,
    aten.ge.Tensor: aten.gt.Tensor,
    aten.gt.Scalar: aten.ge.Scalar,
    aten.ge.Scalar: aten.gt.Scalar,
    aten.eq.Scalar: aten.ne.Scalar,
}


def other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value + 1, value - 1] if abs(value) < 1000 else []
    if isinstance(value, float):
        return [0.0 if value == -torch.inf else value + 0.25]
    if isinstance(value, list) and len(value) == 1:
        return [[other] for other in other_values(value[0])]
    if isinstance(value, list) and len(value) == 2 and isinstance(value[0], Node):
        return [value[::-1]]
    return []


def changes(node):
    """Each is a target and its arguments."""
    if node.target in LOOKALIKES:
        yield LOOKALIKES[node.target], node.args
    for i, arg in enumerate(node.args if nodes.name(node) not in ("view", "reshape") else ()):
        for other in other_values(arg):
            yield node.target, (*node.args[:i], other, *node.args[i + 1 :])


def keeps_layout(node, target, args):
    """If it does, the rest of the graph's fake values still hold."""
    args, kwargs = torch.fx.map_arg((args, node.kwargs), lambda arg: arg.meta["val"])
    old = nodes.value(node)
    try:
        with old.fake_mode:
            new = target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return False
    return (new.shape, new.dtype) == (old.shape, old.dtype)


def changed(traced, name=None, target=None, args=None):
    graph = copy.deepcopy(traced.graph)
    named = {node.name: node for node in graph.nodes}
    if name:
        named[name].target = target
        named[name].args = torch.fx.map_arg(args, lambda arg: named[arg.name])
    return GraphModule(traced, graph)


def assert_changes_are_followed(dynamo_graph, inputs, monkeypatch, ops, every, wanted):
    """The graph fuses into so many `ops`. Its results and inputs are compared, if `wanted`."""

    def fused(module):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "retrace", lambda *_: module)
            return backend.fuse(dynamo_graph, inputs, backend.Options("cpu"))

    def run(module):
        is_copied = [torch.is_tensor(x) and not isinstance(x, torch.nn.Parameter) for x in inputs]
        args = [x.clone() if copied else x for x, copied in zip(inputs, is_copied, strict=True)]
        return [*filter(wanted, (*module(*args), *compress(args, is_copied)))]

    traced = backend.retrace(dynamo_graph, inputs)
    original, (whole, refusals) = run(traced), fused(changed(traced))
    assert len(launches(whole)) == ops and not refusals
    kept = {node.name for node in whole.graph.nodes}
    removed = [n for n in traced.graph.nodes if n.name not in kept and nodes.is_tensor(n)]
    found = [(n.name, *c) for n in removed for c in changes(n) if keeps_layout(n, *c)]
    declined = []
    for change in found[::every]:
        module = changed(traced, *change)
        try:
            expected = run(module)
        except (RuntimeError, IndexError):  # an index is out of range
            continue
        is_finite = all(x.isfinite().all() for x in expected)
        if is_finite and not all(map(torch.equal, expected, original)):
            module, refusals = fused(module)
            assert max(map(error, run(module), expected)) < 1e-4, change
            assert refusals or len(launches(module)) == ops, change
            declined.append(bool(refusals))
    assert len(declined) > 20 and any(declined)
