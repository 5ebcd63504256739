"""The A8W8 paths of the PyPTO kernels, in the interpreter."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.calls import UNSPLIT, bits, launch
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.gqa import (
    DECODE_LAYER,
    LM_HEAD,
    OUTPUT_MLP,
    PREFILL_LAYER,
)
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths
from torch_pypto._ops.tolerance import error, tolerance

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO"),
]

# 76 tokens: the last query tile of each sequence and the bucket of rows are both partly full.
INT8 = Sample(new_tokens=(70, 1, 5), int8=PROJECTIONS, biases=True, norm_biases=True)
DEEP = Widths(hidden=2080, heads=4, inner=8800)
CASES = {
    **{name: (contract, INT8) for name, contract in UNSPLIT.items() if name != "paged_attention"},
    "one token": (DECODE_LAYER, replace(INT8, contexts=(130,), dtype=torch.float16)),
    "some projections in float": (DECODE_LAYER, replace(INT8, int8=("k", "o", "gate"))),
    "norm biases alone": (DECODE_LAYER, replace(INT8, int8=())),
    "rows longer than a tile": (OUTPUT_MLP, replace(INT8, widths=DEEP)),
    "several waves": (LM_HEAD, replace(INT8, widths=Widths(hidden=64, vocab=13001))),
    "a head without a norm": (LM_HEAD, replace(INT8, norms=False)),
}


@pytest.mark.parametrize("case", CASES)
def test_as_the_reference_and_no_other_slot_is_written(case):
    contract, sample = CASES[case]
    ours, theirs = sample.operands(contract), sample.operands(contract)
    assert error(launch(contract, ours, "sim"), contract.reference(theirs)) <= tolerance(
        contract, theirs
    )
    for name in contract.written:
        got, want = (getattr(call, name).flatten(0, 1) for call in (ours, theirs))
        written = torch.isin(torch.arange(len(want)), theirs.slots)
        assert error(got[written], want[written]) <= tolerance(contract, theirs)
        assert torch.equal(bits(got[~written]), bits(want[~written]))


@pytest.mark.parametrize("contract", [PREFILL_LAYER, LM_HEAD], ids=lambda contract: contract.name)
def test_an_all_zero_row_stays_zero(contract):
    call = replace(INT8, biases=False, norm_biases=False).operands(contract)
    row = 70 if contract is PREFILL_LAYER else 1  # a sequence's only token
    call.hidden[row] = 0
    out = launch(contract, call, "sim")
    assert out.isfinite().all()
    assert not out[row].any()
