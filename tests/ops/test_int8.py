"""Int8 arithmetic, held closer than the tolerance of a whole layer can hold it."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.calls import (
    INSTRUCTION_SETS,
    assert_conforms,
    changed,
    launch,
    on_kernels,
    placed,
    use_instruction_set,
)
from torch_pypto._ops.families import gqa
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths
from torch_pypto._ops.tolerance import TOLERANCE, error

INT8 = Sample(
    dtype=torch.float16, contexts=(2,) * 13, page_size=16, int8=PROJECTIONS, norm_biases=True
)


def assert_most_rows_have_the_references_codes(actual, expected):
    """A last place changes a code in few rows. A wrong scale or rounding changes some in all."""
    errors = torch.tensor([error(*rows) for rows in zip(actual, expected, strict=True)])
    assert errors.median() <= TOLERANCE[torch.float16] / 4


@on_kernels
@pytest.mark.parametrize(
    "contract", [gqa.QKV_ROPE_CACHE, gqa.OUTPUT_MLP, gqa.LM_HEAD], ids=lambda c: c.name
)
def test_each_stage_finds_the_references_codes(contract, executor):
    ours, theirs = placed(INT8.operands(contract), executor), INT8.operands(contract)
    out = launch(contract, ours, executor)
    assert_most_rows_have_the_references_codes(out, contract.reference(theirs))
    for name in contract.written:
        assert_most_rows_have_the_references_codes(
            *(getattr(call, name).cpu().flatten(0, 1)[theirs.slots] for call in (ours, theirs))
        )


@on_kernels
def test_ties_go_to_even_and_a_weight_may_be_minus_128(executor):
    """With a peak of 127 the scale is 1, so that the result shows the codes."""
    ties = torch.cat([torch.tensor([127]), torch.arange(-125.5, 127, 1), torch.tensor([-127, 0])])
    call = changed(
        INT8.operands(gqa.INT8_LINEAR),
        hidden=torch.stack([ties, -ties, 0 * ties]).half(),
        linear_weight=torch.eye(256, dtype=torch.int8) * -128,
        linear_weight_scale=torch.full((256, 1), -1 / 128),
    )
    out = launch(gqa.INT8_LINEAR, placed(call, executor), executor)
    assert torch.equal(out.cpu(), call.hidden.round())


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_the_largest_products_do_not_saturate(name, monkeypatch):
    use_instruction_set(monkeypatch, name)
    call = changed(
        INT8.operands(gqa.INT8_LINEAR),
        hidden=torch.tensor([[127.0], [-127]]).repeat(1, 1 << 15),
        linear_weight=torch.tensor([[127], [-128]], dtype=torch.int8).repeat(1, 1 << 15),
        linear_weight_scale=torch.full((2, 1), 2.0**-15),
    )
    expected = torch.outer(call.hidden[:, 0], call.linear_weight[:, 0].float())
    assert torch.equal(launch(gqa.INT8_LINEAR, call), expected)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_a_zero_row_stays_zero_and_a_nan_stays_in_its_row(name, monkeypatch):
    use_instruction_set(monkeypatch, name)
    call = replace(INT8, contexts=(1,) * 4, norm_biases=False).operands(gqa.DECODE_LAYER)
    call.hidden[1], call.hidden[2, 5] = 0, torch.nan
    out = launch(gqa.DECODE_LAYER, call)
    assert not out[1].any() and out[2].isnan().all() and out[[0, 3]].isfinite().all()


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_a_prefill_that_ends_within_a_tile_writes_no_further(name, monkeypatch):
    use_instruction_set(monkeypatch, name)
    sample = replace(INT8, widths=Widths(64, 2, 1, 64, 64), contexts=(271, 9), new_tokens=(271, 3))
    assert_conforms(gqa.PREFILL_LAYER, lambda: sample.operands(gqa.PREFILL_LAYER), "cpu")
