"""The product of codes with a scale for each group. `make sanitize` runs these under ASan."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.helpers.calls import (
    INSTRUCTION_SETS,
    assert_conforms,
    launch,
    sample,
    use_instruction_set,
)
from torch_pypto._ops.families import gqa, mla, moe
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.gqa import Sample, Widths
from torch_pypto._ops.samples.making import Coding
from torch_pypto._ops.tolerance import error
from torch_pypto._ops.weights import FORMATS, INT4, UINT4, Grouped, Weight

FLOATS = torch.float32, torch.bfloat16, torch.float16
GROUPED = [each for each in FORMATS.values() if isinstance(each, Grouped)]
each_format = pytest.mark.parametrize("form", GROUPED, ids=str)


@pytest.fixture(autouse=True, params=INSTRUCTION_SETS)
def _instruction_set(request, monkeypatch):
    use_instruction_set(monkeypatch, request.param)


def linear(hidden, weight):
    return Operands(hidden=hidden, linear=weight)


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_multiplies(hidden, weight):
    assert_conforms(gqa.INT8_LINEAR, partial(linear, hidden, weight), "cpu")


@each_format
@pytest.mark.parametrize("tokens", [1, 2, 32])
def test_every_code_in_every_lane_is_exactly_its_value(form, tokens):
    count = len(form.table)
    codes = (torch.arange(count)[:, None] + 3 * torch.arange(32)) % count
    scale = torch.tensor([[0.75, 3], [-(2.0**-20), 14]]).repeat(count, 1, 1)
    weight = Weight(form, form.pack(codes), scale if form.has_zero else scale[..., 0].clone())
    found = [launch(gqa.INT8_LINEAR, linear(x, weight)) for x in torch.eye(32).split(tokens)]
    assert torch.equal(torch.cat(found).T, form.decode(weight))


@each_format
@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("tokens", [1, 2, 32])
def test_every_code_in_every_lane_in_16_bits(form, dtype, tokens):
    """The scales are powers of two, so that every weight is exact in either dtype."""
    count = len(form.table)
    codes = (torch.arange(count)[:, None] + 3 * torch.arange(160)) % count
    scale = torch.stack([(-2.0) ** torch.arange(-5, 5), torch.arange(10.0)], 1).repeat(count, 1, 1)
    weight = Weight(form, form.pack(codes), scale if form.has_zero else scale[..., 0].clone())
    each = torch.eye(160, dtype=dtype).split(tokens)
    found = torch.cat([launch(gqa.INT8_LINEAR, linear(x, weight)) for x in each])
    assert torch.equal(found.T.float(), form.decode(weight))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_an_outlier_costs_four_bit_products_no_accuracy(dtype):
    """One int8 for each activation would round the outliers' neighbours to zero."""
    hidden, matrix = drawn(4, 256).to(dtype), drawn(64, 256)
    hidden[:, 5::32], matrix[:, 5::32] = torch.tensor([255, -255, 127.5, -256] * 2).to(dtype), 0
    weight = INT4.encode(matrix)
    found = launch(gqa.INT8_LINEAR, linear(hidden, weight))
    assert error(found, hidden.float() @ INT4.decode(weight).T) < 2**-5


@each_format
@pytest.mark.parametrize("tokens", [2, 11])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_reaches_all_of_its_own_token_and_no_other(form, tokens, value):
    hidden = drawn(tokens, 48).bfloat16()
    hidden[1, 7] = value
    found = launch(gqa.INT8_LINEAR, linear(hidden, form.encode(drawn(9, 48), 16))).isfinite()
    assert torch.equal(found, (torch.arange(tokens) != 1)[:, None].expand_as(found))


@each_format
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"),
    [
        *((1, 16, 16), (7, 48, 0), (13, 528, 48), (9, 1200, 0), (301, 4112, 16), (30, 1280, 640)),
        *((55, 576, 64), (21, 1536, 256)),
    ],
)
def test_odd_shapes(form, outputs, inputs, group, threads):
    for turn, tokens in enumerate((1, 2, 3, 7, 18, 12, 37)[: 7 if outputs > 1 else 5], outputs):
        threads(1 + turn % 4)
        coding = Coding(form, group, FLOATS[turn % 3], ordered=turn % 2 == 0)
        hidden, weight = drawn(tokens, inputs), coding.encode(drawn(outputs, inputs))
        assert_multiplies(hidden, weight)
        if outputs > 1:  # or a sum that cancels is measured against itself alone
            assert_multiplies(hidden.to(FLOATS[1 + turn % 2]), weight)


def spread(tensor, axis):
    """The same values, with a gap after each along `axis`."""
    return torch.stack([tensor, torch.full_like(tensor, 99)], axis + 1).select(axis + 1, 0)


@each_format
@pytest.mark.parametrize("tokens", [1, 5])
def test_strided_tensors(form, tokens):
    hidden, weight = drawn(tokens, 96), Coding(form, 48, ordered=True).encode(drawn(11, 96))
    assert_multiplies(hidden, weight.map(partial(spread, axis=0)))
    assert_multiplies(hidden, weight._replace(scale=weight.scale[:1].expand_as(weight.scale)))
    for axis in range(1, weight.scale.dim()):
        assert_multiplies(hidden, weight._replace(scale=spread(weight.scale, axis)))


@pytest.mark.parametrize("tokens", [1, 5])
def test_an_order_that_names_no_input_is_clamped(tokens):
    weight = Coding(INT4, 16, ordered=True).encode(drawn(5, 48))
    weight.order[:5] = torch.tensor([-1, 48, 2**31 - 1, -(2**31), weight.order[5]])
    assert_multiplies(drawn(tokens, 48), weight)


@pytest.mark.parametrize("seed", range(6))
def test_a_layer_whose_projections_each_have_their_own_format_and_order(seed, threads):
    threads(1 + seed % 4)
    contexts = (3,) * (1, 2, 11)[seed // 2]
    layer = Sample(Widths(80, 3, 1, 48, 112), FLOATS[seed % 3], contexts, biases=True, seed=seed)

    def make():
        rng, call = random.Random(seed), layer.operands(gqa.DECODE_LAYER)
        for name, weight in rng.sample([*call.weights().items()], 6):
            coded = Coding(rng.choice(GROUPED), 16).encode(weight.values)
            if rng.random() < 0.7:
                order = rng.sample(range(coded.inputs), coded.inputs)
                coded = coded._replace(order=torch.tensor(order, dtype=torch.int32))
            call |= Operands.of(coded.arguments(name).items())
        return call

    assert_conforms(gqa.DECODE_LAYER, make, "cpu")


@pytest.mark.parametrize("contract", [moe.MOE_BLOCK, mla.MLA_BLOCK], ids=lambda c: c.name)
@pytest.mark.parametrize("tokens", [1, 19])
def test_deepseek_in_fp32_with_orders(contract, tokens):
    coded = sample(dtype=torch.float32, contexts=(9,) * tokens, held=range(4, 12))
    coded = replace(coded, coding=Coding(UINT4, 16, ordered=True))
    assert_conforms(contract, partial(coded.operands, contract), "cpu")


@pytest.mark.parametrize("coding", [None, Coding(UINT4, 16, ordered=True)], ids=["float", "uint4"])
@pytest.mark.parametrize("tokens", [23, 150])
def test_experts_with_few_tokens_beside_experts_with_many(coding, tokens):
    coded = replace(sample(dtype=torch.bfloat16, contexts=(1,) * tokens), coding=coding)
    assert_conforms(moe.MOE_BLOCK, partial(coded.operands, moe.MOE_BLOCK), "cpu")
