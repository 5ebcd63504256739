"""A DeepSeek V4 step with one node changed computes what the changed graph does, fused or not."""

import pytest
import torch

from tests.compiler.changes import assert_changes_are_followed
from tests.helpers.deepseek import SPARSE, tiny
from tests.helpers.models import VOCAB, forced_logits, prompts

EVERY = 8  # of some 400 changes; set it to 1 after work on a recogniser


def is_logits(x):
    return x.shape[-1:] == (VOCAB,)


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
        assert_changes_are_followed(graph, inputs, monkeypatch, 4, EVERY, is_logits)
        checked.append(graph)
        return graph.forward

    # The step closes a later group, none, the first and the second.
    ids, mask = prompts(24, 21, 4, 8)
    forced_logits(model, ids, mask, 1, "dynamic", torch.compile(model, backend=check))
    assert len(checked) == 1
