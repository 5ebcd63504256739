"""A DeepSeek V4 step with one node changed computes what the changed graph does, fused or not.

Tracing is slow, so one traced graph is changed many times.
"""

import copy

import pytest
import torch
from torch.fx import GraphModule, Node

from tests.helpers.deepseek import SPARSE, tiny
from tests.helpers.models import VOCAB, forced_logits, prompts
from torch_pypto._compiler import backend
from torch_pypto._compiler.graph import nodes
from torch_pypto._compiler.passes.replaying import launches
from torch_pypto._ops.tolerance import error

EVERY = 8  # of some 400 changes; set it to 1 after work on a recogniser
aten = torch.ops.aten
LOOKALIKES = {
    aten.add.Tensor: aten.sub.Tensor,
    aten.sub.Tensor: aten.add.Tensor,
    aten.mul.Tensor: aten.add.Tensor,
    aten.div.Tensor: aten.mul.Tensor,
    aten.neg.default: aten.clone.default,
    aten.sigmoid.default: aten.tanh.default,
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


def logits(module, inputs):
    copies = [x if isinstance(x, torch.nn.Parameter) else x.clone() for x in inputs]
    (found,) = (x for x in module(*copies) if x.shape[-1:] == (VOCAB,))
    return found


def assert_changes_are_followed(dynamo_graph, inputs, monkeypatch):
    def fused(module):
        monkeypatch.setattr(backend, "retrace", lambda *_: module)
        return backend.fuse(dynamo_graph, inputs, backend.Options("cpu"))

    traced = backend.retrace(dynamo_graph, inputs)
    original, (whole, refusals) = logits(traced, inputs), fused(changed(traced))
    assert len(launches(whole)) == 4 and not refusals
    kept = {node.name for node in whole.graph.nodes}
    removed = [n for n in traced.graph.nodes if n.name not in kept and nodes.is_tensor(n)]
    found = [(n.name, *c) for n in removed for c in changes(n) if keeps_layout(n, *c)]
    left = []
    for change in found[::EVERY]:
        module = changed(traced, *change)
        try:
            expected = logits(module, inputs)
        except (RuntimeError, IndexError):  # an index is out of range
            continue
        if expected.isfinite().all() and not torch.equal(expected, original):
            module, refusals = fused(module)
            assert error(logits(module, inputs), expected) < 1e-4, change
            assert refusals or len(launches(module)) == 4, change
            left.append(len(launches(module)))
    assert len(left) > 20 and min(left) < 4


@pytest.fixture
def _unwritten_memory_is_nan():
    """Some changes leave rows of a `torch.empty` unwritten, and then no result is the right one."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.usefixtures("_unwritten_memory_is_nan")
def test_a_changed_node_is_followed_or_declined(monkeypatch):
    layers = {"num_hidden_layers": 1, "layer_types": [SPARSE], "mlp_layer_types": ["moe"]}
    model, checked = tiny("deepseek_v4", hc_sinkhorn_iters=2, **layers), []

    def check(graph, inputs):
        assert_changes_are_followed(graph, inputs, monkeypatch)
        checked.append(graph)
        return graph.forward

    # The step closes a later group, none, the first and the second.
    ids, mask = prompts(24, 21, 4, 8)
    forced_logits(model, ids, mask, 1, "dynamic", torch.compile(model, backend=check))
    assert len(checked) == 1
