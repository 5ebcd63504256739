"""Gated DeltaNet at its edges. `make emitted` runs `EDGES` too."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.executors.ascend.kernels.test_compile import assert_compile_unchanged, lowered
from tests.helpers.calls import assert_conforms, changed
from torch_pypto._executors.ascend import lowering
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.gated_delta import DELTA_FRONT, DELTA_LAYER, DELTA_OUTPUT
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

NARROW = DeltaWidths(hidden=32, key_heads=1, value_heads=2, key_dim=32, value_dim=16, inner=32)
STEP = DeltaSample(NARROW, torch.float16, contexts=(9, 1, 9, 1), in_place=False)
PROMPT = replace(STEP, contexts=(99, 9, 64, 9), new_tokens=(65, 0, 64, 2), kept=3)


def edited(sample, edit):
    def operands(contract):
        edit(call := sample.operands(contract))
        return call

    return SimpleNamespace(operands=operands)


def _keep_some(call):
    call.states_to[2:, 0] = -1


def _repeat_a_token(call):
    """With equal keys and no decay, the triangular system is as dense as it can be."""
    call.projected[:] = call.projected[0].clone()
    call.projected[:, -4:] = torch.tensor([9, 9, -20, -20])


def _forget_at_once(call):
    call.projected[::3, -2:] = 3e4


EDGES = {
    "a step that keeps some states": edited(STEP, _keep_some),
    "spans that are empty, full and not kept": edited(PROMPT, _keep_some),
    "a repeated token": edited(replace(STEP, contexts=(64,), new_tokens=(64,)), _repeat_a_token),
    "decays far below fp32's range": edited(PROMPT, _forget_at_once),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", EDGES)
def test_edges(case):
    assert_conforms(DELTA_OUTPUT, partial(EDGES[case].operands, DELTA_OUTPUT), "sim")


@pytest.mark.slow
@pytest.mark.thorough
def test_the_passes_change_nothing_and_a_graph_waits_for_its_slots():
    def with_numbers(call):
        for cache in (call.conv_cache, call.recurrent_cache):
            cache.nan_to_num_()

    assert_compile_unchanged(
        (contract, edited(replace(sample, contexts=(9,), new_tokens=new), with_numbers))
        for contract, sample, new in ((DELTA_LAYER, STEP, None), (DELTA_OUTPUT, PROMPT, (3,)))
    )


@pytest.mark.parametrize("sample", [STEP, PROMPT], ids=["step", "prompt"])
def test_a_slot_outside_the_caches_is_none(sample):
    """A card does not check indices."""
    call = sample.operands(DELTA_OUTPUT)
    call.states_from[0], call.states_to[2:] = -2, len(call.conv_cache)
    spans = lowering.lower(DELTA_OUTPUT, call).tensors["spans"]
    assert spans[0, 0] == -1
    assert call.states_to[0, 0] in spans[:, 1]
    assert spans[:, 1].max() < len(call.conv_cache)


def test_sequences_slots_and_kept_states_within_a_bucket_share_a_kernel():
    steps = [replace(STEP, contexts=(5,) * n, kept=n) for n in (5, 6, 16)]
    prompts = [replace(each, new_tokens=(1,) * len(each.contexts)) for each in steps]
    for samples in (steps, prompts):
        assert len({lowered(DELTA_LAYER, each)[0] for each in samples}) == 1


@pytest.mark.parametrize(
    ("widths", "why"),
    [
        ({"key_dim": 24}, "a head's state is 24 by 16"),
        ({"value_dim": 256}, "a head's state is 32 by 256"),
        ({"value_heads": 129}, "there are 129 value heads"),
        ({"taps": 9}, "there are 9 taps"),
    ],
)
def test_limits(widths, why):
    call = replace(STEP, widths=replace(NARROW, **widths)).operands(DELTA_FRONT)
    assert why in lowering.declines(DELTA_FRONT, call)


def test_states_with_gaps_are_declined():
    call = STEP.operands(DELTA_FRONT)
    call = changed(call, recurrent_cache=call.recurrent_cache.mT.contiguous().mT)
    assert lowering.declines(DELTA_FRONT, call) == "recurrent_cache is not contiguous"
