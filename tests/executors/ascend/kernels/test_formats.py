"""One token has kernels of its own for the formats with groups, and experts may come in banks."""

from contextlib import contextmanager

import pytest
import torch

from tests.helpers.calls import assert_conforms, launch, sample
from tests.ops.cases.formats import CODINGS, mixed
from torch_pypto._executors.ascend import lowering
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families import deepseek_v4, gqa, mla, moe
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._ops.tolerance import TOLERANCE, error
from torch_pypto._ops.weights import Weight
from torch_pypto._runtime import dispatch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO"),
]

ONE = sample(contexts=(132,))
ONE_TOKEN = {
    gqa.DECODE_LAYER: mixed(Sample(contexts=(131,), dtype=torch.float16, biases=True)),
    mla.MLA_BLOCK: mixed(sample({"hidden": 96}, contexts=(131,))),
    moe.OUTPUT_MOE: mixed(ONE, "fp4", "uint4", "fp8"),
    deepseek_v4.HYPER_ATTENTION: mixed(ONE, "fp8"),
}
FEW = {"hidden": 64, "experts": 8, "top_experts": 4, "inner": 0}
BANKS = {
    "float": sample(FEW, groups=(1, 1)),
    "int8": sample(FEW, groups=(1, 1), contexts=(1,), int8=True),
    "uint4": sample(FEW, groups=(1, 1), contexts=(1,), coding=CODINGS["uint4"]),
}


@pytest.mark.parametrize("contract", ONE_TOKEN, ids=lambda contract: contract.name)
def test_one_token(contract):
    assert_conforms(contract, lambda: ONE_TOKEN[contract].operands(contract), "sim")


@pytest.mark.parametrize("tokens", [1, 32])
@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
def test_every_code_is_exact_in_each_place(coding, tokens):
    """Each output has one byte, and the last token picks one of its codes."""
    form = coding.format
    values = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 32 // form.per_element)
    scale = torch.tensor([0.25, 3.0])[: 1 + form.has_zero].repeat(256, 1, 1).squeeze(2)
    weight = Weight(form, values, scale)
    for column in range(form.per_element):
        hidden = torch.eye(32, dtype=torch.float16).roll(column + 1, 1)[-1:].repeat(tokens, 1)
        call = gqa.INT8_LINEAR.take(Operands(hidden=hidden, linear=weight))
        found = launch(gqa.INT8_LINEAR, call, "sim")
        assert torch.equal(found[-1].float(), form.decode(weight)[:, column])


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e20])
@pytest.mark.parametrize("tokens", [1, 2])
def test_inputs_may_be_beyond_fp16(tokens, size):
    call = mixed(Sample(contexts=(1,) * tokens), "uint8").operands(gqa.INT8_LINEAR)
    call.hidden = call.hidden * size
    found, wanted = launch(gqa.INT8_LINEAR, call, "sim"), gqa.INT8_LINEAR.reference(call)
    assert error(found / (size or 1), wanted / (size or 1)) <= TOLERANCE[torch.bfloat16]


@contextmanager
def three_experts_to_a_tensor(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "MOST_ELEMENTS", 3 * call.experts_in.values[0].numel())
        patch.setattr(dispatch.OPS["moe_block"], "plans", {})
        tensors = lowering.lower(moe.MOE_BLOCK, call).tensors
        assert "experts_out_2_weight" in tensors
        assert tensors["experts_in_1_weight"].data_ptr() == call.experts_in.values[3].data_ptr()
        yield


@pytest.mark.parametrize("each", BANKS.values(), ids=BANKS)
def test_experts_in_banks(each):
    with three_experts_to_a_tensor(each.operands(moe.MOE_BLOCK)):
        assert_conforms(moe.MOE_BLOCK, lambda: each.operands(moe.MOE_BLOCK), "sim")
