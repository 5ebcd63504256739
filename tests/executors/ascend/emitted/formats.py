"""The formats with groups, for one token and for many, whose kernels have little in common."""

from dataclasses import replace

import torch

from tests.executors.ascend.emitted.checks import assert_emitted_code_conforms, cases
from tests.executors.ascend.emitted.ops import FEW_EXPERTS, SMALL, any_sample
from tests.executors.ascend.kernels import test_formats
from tests.helpers.calls import sample
from tests.ops.cases.formats import CODINGS, mixed
from torch_pypto._ops.families import deepseek_v4, gqa, mla, moe
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._ops.samples.making import Coding
from torch_pypto._ops.weights import FP4, FP8, INT4, UINT4, UINT8

# Each has at least five projections, and so every format.
LAYERS = {
    f"{contract.name}, {tokens} tokens": (contract, mixed(any_sample(contract, tokens)))
    for contract, counts in (
        (gqa.DECODE_LAYER, (1, 3, 16)),
        (gqa.PREFILL_LAYER, (129,)),
        (mla.MLA_BLOCK, (1, 17)),
        (moe.OUTPUT_MOE, (1, 129)),
        (deepseek_v4.HYPER_MOE, (1,)),
    )
    for tokens in counts
}
V4 = {
    f"hyper_attention, {tokens} tokens": (
        deepseek_v4.HYPER_ATTENTION,
        mixed(any_sample(deepseek_v4.HYPER_ATTENTION, tokens), "fp8", "fp4", "int4", "uint8"),
    )
    for tokens in (1, 3)
}
EXPERTS = {
    f"experts of which some are not chosen, {tokens} tokens": (
        moe.MOE_BLOCK,
        mixed(
            sample(FEW_EXPERTS | {"inner": 0}, contexts=(1,) * tokens, held=range(2, 8)),
            "fp4",
            "uint4",
        ),
    )
    for tokens in (1, 3)
}
HEADS = {
    f"a vocabulary of several waves, {tokens} tokens": (
        gqa.LM_HEAD,
        mixed(Sample(replace(SMALL, vocab=12400), contexts=(1,) * tokens), "int4"),
    )
    for tokens in (1, 3)
}
# Several slabs and a shorter one, rows of several tiles, and groups of a whole row.
TILES = {
    f"{name}, {tokens} tokens": (
        gqa.MLP_BLOCK,
        mixed(Sample(replace(SMALL, **widths), contexts=(1,) * tokens), *codings),
    )
    for name, widths, codings in (
        (
            "slabs",
            {"hidden": 1152, "inner": 4352},
            (Coding(INT4, 128), Coding(FP8, 128), Coding(UINT4, 128, torch.float16)),
        ),
        ("equal inputs", {}, ("int4", "uint4", "uint8")),
        ("long rows", {"inner": 17408}, (CODINGS["int4"], Coding(FP4, 32), Coding(UINT8, 0))),
        (
            "odd widths",
            {"hidden": 48, "inner": 80},
            (Coding(UINT4, 16, ordered=True), Coding(FP4, 0), Coding(INT4, 16)),
        ),
    )
    for tokens in (1, 3)
}


@cases({}, LAYERS | V4 | EXPERTS | HEADS | TILES)
def test_matches_the_reference(contract, sample):
    assert_emitted_code_conforms(contract, sample)


@cases({}, {name: (moe.MOE_BLOCK, each) for name, each in test_formats.BANKS.items()})
def test_experts_in_banks(contract, sample):
    with test_formats.three_experts_to_a_tensor(sample.operands(contract)):
        assert_emitted_code_conforms(contract, sample)
