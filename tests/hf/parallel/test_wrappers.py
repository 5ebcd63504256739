"""These fail when transformers changes the private names by which its wrappers are recognised."""

import functools
from types import SimpleNamespace

import pytest
from torch import nn
from transformers.distributed import expert_parallel, tensor_parallel

from torch_pypto._hf.parallel import wrappers

STYLES = tensor_parallel.ALL_PARALLEL_STYLES


def wrapped(style, module=None):
    return STYLES[style].install_forward(module or nn.Linear(2, 2), mesh=None)


def doubled(module):
    """With a forward of the user's, which looks like the one that it replaces."""
    before = module.forward
    module.forward = functools.wraps(before)(lambda *args: 2 * before(*args))
    return module


@pytest.fixture
def dispatched(monkeypatch):
    monkeypatch.setattr(expert_parallel, "get_process_group_ranks", list)

    def dispatched(way="auto", sharing=(0, 1), module=None):
        module = module or nn.Identity()
        module.num_experts = 4
        experts, tokens = (SimpleNamespace(get_group=ranks.__iter__) for ranks in ((0, 1), sharing))
        style = STYLES[wrappers.EXPERTS]
        return style.install_forward(module, experts, tp_mesh=tokens, ep_implementation=way)

    return dispatched


@pytest.mark.parametrize(
    "style",
    [wrappers.COLUMNS, wrappers.ROWS, wrappers.LATENT, "colwise_gather_output", "colwise_rep"],
)
def test_a_style_is_named(style):
    assert wrappers.style_of(wrapped(style)) == style


@pytest.mark.parametrize("way", ["auto", "all_to_all", "all_reduce"])
def test_experts_are_named(way, dispatched):
    assert wrappers.style_of(dispatched(way)) == wrappers.EXPERTS


def test_experts_over_ranks_with_other_tokens_are_told_apart(dispatched):
    assert "different tokens" in wrappers.style_of(dispatched(sharing=(0,)))


def test_the_users_code_inside_or_around_a_wrapper_is_not_recognised(dispatched):
    borrowing = nn.Linear(2, 2)
    borrowing.forward = wrapped(wrappers.COLUMNS).forward
    for module in (
        nn.Linear(2, 2),
        borrowing,
        doubled(wrapped(wrappers.COLUMNS)),
        wrapped(wrappers.COLUMNS, doubled(nn.Linear(2, 2))),
        doubled(dispatched()),
        dispatched(module=doubled(nn.Identity())),
    ):
        assert wrappers.style_of(module) is None


def test_the_users_own_style_or_dispatch_is_not_recognised(dispatched, monkeypatch):
    class Columns(tensor_parallel.ColwiseParallel): ...

    class AutoEP(expert_parallel.AutoEP): ...

    monkeypatch.setitem(STYLES._global_mapping, wrappers.COLUMNS, Columns())
    monkeypatch.setitem(expert_parallel.EPImplementationInterface._global_mapping, "auto", AutoEP)
    assert wrappers.style_of(wrapped(wrappers.COLUMNS)) is None
    assert wrappers.style_of(dispatched()) is None


def test_the_hook_that_sums_gradients():
    (hook,) = wrapped("replicated_with_grad_allreduce")._forward_pre_hooks.values()
    assert wrappers.is_for_training(hook)
    assert not wrappers.is_for_training(functools.wraps(hook)(lambda module, args: None))
