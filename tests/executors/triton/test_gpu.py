"""What only a GPU can show: a real model's sizes, and that an op never waits for the device."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.calls import assert_conforms, launch, placed
from torch_pypto._ops.families import gqa
from torch_pypto._ops.families.gated_delta import DELTA_LAYER
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths

pytestmark = pytest.mark.cuda

ONE = Sample(Widths(4096, 32, 8, 128, 12288, 151936), contexts=(5000,))
BATCH = replace(ONE, contexts=tuple(range(1, 1600, 100)))
CALLS = {
    "one": (gqa.DECODE_LAYER, ONE),
    "batch": (gqa.DECODE_LAYER, BATCH),
    "int8": (gqa.DECODE_LAYER, replace(BATCH, int8=PROJECTIONS)),
    "prefill": (gqa.PREFILL_LAYER, replace(ONE, contexts=(700, 9), new_tokens=(500, 9))),
    "head": (gqa.LM_HEAD, ONE),
}


@pytest.mark.parametrize(("contract", "sample"), CALLS.values(), ids=CALLS)
def test_at_qwen3_8bs_shape(contract, sample):
    assert_conforms(contract, lambda: sample.operands(contract), "triton")


@pytest.mark.parametrize("new_tokens", [None, (100, 1, 9)])
def test_a_delta_layer_at_qwen3_5_27bs_shape(new_tokens):
    sample = DeltaSample(DeltaWidths(5120, 16, 48, 128, 128, 4, 17408), new_tokens=new_tokens)
    assert_conforms(DELTA_LAYER, lambda: sample.operands(DELTA_LAYER), "triton")


@pytest.mark.parametrize("contract", gqa.CONTRACTS, ids=lambda contract: contract.name)
def test_never_waits_for_the_device_and_repeats_exactly(contract):
    call = placed(Sample(new_tokens=(70, 1, 5), masked=True).operands(contract), "triton")
    first = launch(contract, call, "triton")
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = launch(contract, call, "triton")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)
