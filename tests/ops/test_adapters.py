"""LoRA adapters: on every projection that may have one, on every executor."""

import pytest
import torch

from tests.helpers.adapters import adapted
from tests.helpers.calls import EXECUTORS, INSTRUCTION_SETS, assert_conforms, changed, launch
from tests.ops.cases import CASES, reasons_to_decline
from torch_pypto._ops.families import CONTRACTS, gqa, moe
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._ops.tolerance import TOLERANCE, error
from torch_pypto._ops.weights import Adapter

# With the dtypes of their adapters, of which None is the model's.
WIDE, NARROW, MIXED = (torch.float32,), (None,), (torch.float32, None, None)
ADAPTED = {
    "decode_layer-one": WIDE,
    "decode_layer-fp32": WIDE,
    "decode_layer-int8": MIXED,
    "decode_layer-in_uint4": WIDE,
    "prefill_layer-ragged": MIXED,
    "prefill_layer-long": WIDE,
    "qkv_rope_cache-fp16_biases": NARROW,
    "output_mlp-ragged": NARROW,
    "attention_front-gated": WIDE,
    "attention_block-ragged": WIDE,
    "mlp_block-in_int4": MIXED,
    "lm_head-int8": WIDE,
    "output_moe-shared_gate": WIDE,
    "moe_block-int8": MIXED,
    "mla_prolog-no_q_rank": WIDE,
    "lightning_indexer-ragged": WIDE,
    "latent_attention-ragged": NARROW,
    "mla_front-fp32": WIDE,
    "mla_front-packed_fp16": MIXED,
    "mla_block-no_indexer": WIDE,
    "hyper_attention-sparse": MIXED,
    "hyper_moe-hashed": WIDE,
    "hyper_moe_block-fp32": WIDE,
    "hyper_mlp_block-int8": WIDE,
    "delta_layer-decode": WIDE,
    "delta_front-packed_fp16": MIXED,
    "delta_inputs-int8": WIDE,
    "delta_output-decode": NARROW,
}
INTERPRETED_IN_CI = "decode_layer-int8", "latent_attention-ragged", "lm_head-int8"


def operands(case):
    contract, sample = CASES[case]
    return adapted(contract, sample.operands(contract), dtypes=ADAPTED[case])


def on(case, executor):
    is_costly = executor in ("sim", "triton") and case not in INTERPRETED_IN_CI
    marks = [*EXECUTORS[executor], *[pytest.mark.thorough] * is_costly]
    return pytest.param(case, executor, marks=marks)


def runs_without_adapters(case, executor):
    is_wide = CASES[case][1].dtype == torch.float32 and executor not in INSTRUCTION_SETS
    return not is_wide and not reasons_to_decline(case, executor)


@pytest.mark.parametrize(
    ("case", "executor"),
    [
        on(case, executor)
        for case in ADAPTED
        for executor in EXECUTORS
        if executor != "reference" and runs_without_adapters(case, executor)
    ],
    indirect=["executor"],
)
def test_matches_the_reference(case, executor):
    assert_conforms(CASES[case][0], lambda: operands(case), executor)


@pytest.mark.parametrize("case", ["prefill_layer-ragged", "lm_head-int8", "mla_front-packed_fp16"])
def test_threads_share_the_outputs(case, threads):
    threads(3)
    assert_conforms(CASES[case][0], lambda: operands(case), "cpu")


def test_every_op_that_takes_adapters_has_a_case():
    taking = {contract for contract in CONTRACTS.values() if contract.adaptable}
    assert {CASES[case][0] for case in ADAPTED} == taking


@pytest.mark.parametrize("case", [case for case in ADAPTED if case.endswith("fp32")])
def test_the_reference_computes_what_the_merged_weights_do(case):
    (contract, sample), call = CASES[case], operands(case)
    merged = sample.operands(contract)
    for name, weight in call.weights().items():
        if weight.adapter is not None:
            a, b, scale = weight.adapter
            getattr(merged, name).values.add_(b @ a, alpha=scale)
    expected = contract.reference(merged)
    assert error(launch(contract, call, "reference"), expected) <= TOLERANCE[torch.float32]
    assert error(contract.reference(sample.operands(contract)), expected) > 0.1


def test_the_schema_and_the_fake_kernel_tell_what_the_op_does():
    args = gqa.OUTPUT_MLP.positional(operands("output_mlp-ragged"))
    assert set(torch.library.opcheck(gqa.OUTPUT_MLP.op, args).values()) == {"SUCCESS"}


def test_adapters_may_be_listed_in_any_order_and_are_read_at_each_call():
    contract, call = gqa.MLP_BLOCK, Sample().operands(gqa.MLP_BLOCK)
    both = adapted(contract, call, ranks=(4, 7), only=("gate", "up"))
    matrices = [*both.up.adapter[:2], *both.gate.adapter[:2]]
    listed = changed(call, adapters=matrices, adapted="up=-0.75 gate=2")
    assert torch.equal(launch(contract, listed), launch(contract, both))
    both.up.adapter.b.zero_(), both.gate.adapter.a.zero_()
    assert torch.equal(launch(contract, listed), launch(contract, call))


A, B = torch.ones(4, 192), torch.ones(320, 4)


@pytest.mark.parametrize(
    ("matrices", "names", "message"),
    [
        ([A, B], None, "two matrices for each of the 0 projections in adapted, and has 2"),
        (None, "up=1", "two matrices for each of the 1 projections in adapted, and has 0"),
        ([A, B], "q=1", "adapted may name gate, up, down once each, and has q"),
        ([A, B, A, B], "up=1 up=1", "once each, and has up"),
        ([A, B], "up", "a finite scale, as in q=2, and has up"),
        ([A, B], "up=nan", "a finite scale"),
        ([A, B[:, :3]], "up=1", "up_adapter_rank is 4 in up_adapter_a"),
        ([A, B], "down=1", r"down_adapter_a must be \[down_adapter_rank, inner\]"),
        ([A[:0], B[:, :0]], "up=1", "up_adapter_rank is empty"),
        ([A.half(), B], "up=1", "up_adapter_a must be torch.bfloat16 or torch.float32"),
    ],
)
def test_bad_adapters_are_named(matrices, names, message):
    call = changed(Sample().operands(gqa.MLP_BLOCK), adapters=matrices, adapted=names)
    with pytest.raises(ValueError, match=message):
        launch(gqa.MLP_BLOCK, call)


def test_an_adapter_that_an_op_cannot_take_is_not_dropped():
    call = Operands.of(Adapter(A, B, 1.0).arguments("experts_in").items())
    with pytest.raises(ValueError, match="moe_block takes no adapter on experts_in"):
        moe.MOE_BLOCK.positional(call)
