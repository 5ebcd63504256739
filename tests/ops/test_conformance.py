"""Every op, on every executor, against its reference."""

from dataclasses import replace

import pytest
import torch

from tests.calls import (
    INSTRUCTION_SETS,
    ON_TRITON,
    assert_conforms,
    bits,
    changed,
    launch,
    use_instruction_set,
)
from torch_pypto._ops.families import gqa
from torch_pypto._ops.samples import Sample, Widths
from torch_pypto._ops.tolerance import TOLERANCE, error

PLAIN = Sample(new_tokens=(70, 1, 5))
SAMPLES = {
    "ragged": PLAIN,
    "one": Sample(Widths(heads=4, kv_heads=1, head_dim=128), contexts=(131,), new_tokens=(3,)),
    "fp16_biases": replace(PLAIN, dtype=torch.float16, biases=True, norms=False, interleaved=True),
    "masked_by_head": replace(PLAIN, masked=True, head_major=True, page_size=200),
    "window": replace(PLAIN, window=40, page_size=48),
}
LAYERS = (gqa.DECODE_LAYER, gqa.PREFILL_LAYER)

each_op = pytest.mark.parametrize("contract", gqa.CONTRACTS.values(), ids=gqa.CONTRACTS)


@pytest.fixture(
    params=[
        *INSTRUCTION_SETS,
        pytest.param("sim", marks=pytest.mark.slow),
        pytest.param("ascend", marks=pytest.mark.npu),
        pytest.param("triton", marks=ON_TRITON),
    ]
)
def executor(request, monkeypatch):
    if request.param not in INSTRUCTION_SETS:
        return request.param
    use_instruction_set(monkeypatch, request.param)
    return "cpu"


@pytest.mark.parametrize(
    ("contract", "sample"),
    [
        pytest.param(contract, sample, id=f"{contract.name}-{name}")
        for contract in gqa.CONTRACTS.values()
        for name, sample in SAMPLES.items()
        # The stages share their pieces with the layers.
        if contract in LAYERS or name in ("ragged", "fp16_biases")
    ],
)
def test_matches_the_reference(contract, sample, executor):
    assert_conforms(contract, lambda: sample.operands(contract), executor)


@pytest.mark.parametrize("batch", [16, 17])
def test_a_full_bucket_and_one_more(batch, executor):
    sample = Sample(contexts=tuple(range(1, batch + 1)), page_size=16)
    assert_conforms(gqa.DECODE_LAYER, lambda: sample.operands(gqa.DECODE_LAYER), executor)


def test_a_prefill_longer_than_a_chunk(executor):
    sample = Sample(Widths(64, 2, 1, 64, 64), contexts=(270, 9), new_tokens=(270, 3))
    assert_conforms(gqa.PREFILL_LAYER, lambda: sample.operands(gqa.PREFILL_LAYER), executor)


def test_padding_rows_write_nothing_and_see_nothing(executor):
    def make():
        call = PLAIN.operands(gqa.DECODE_LAYER)
        call.slots[1], call.lengths[1] = -1, 0
        call.key_cache.nan_to_num_(), call.value_cache.nan_to_num_()
        return call

    assert_conforms(gqa.DECODE_LAYER, make, executor)


@pytest.mark.parametrize("executor", ["cpu", pytest.param("sim", marks=pytest.mark.slow)])
@pytest.mark.parametrize("contract", LAYERS, ids=lambda contract: contract.name)
def test_a_cache_that_is_a_view_is_written_in_place_between_canaries(contract, executor):
    call, expected = PLAIN.operands(contract), PLAIN.operands(contract)
    whole = torch.full((5, *call.key_cache.shape), 7.0, dtype=PLAIN.dtype)
    whole[1], whole[3] = call.key_cache, call.value_cache
    inputs = {name: bits(t).clone() for name, t in call.tensors().items()}
    launch(contract, changed(call, key_cache=whole[1], value_cache=whole[3]), executor)
    contract.reference(expected)
    assert (whole[::2] == 7).all()
    assert error(whole[1], expected.key_cache) <= TOLERANCE[PLAIN.dtype]
    assert error(whole[3], expected.value_cache) <= TOLERANCE[PLAIN.dtype]
    assert all(torch.equal(bits(t), inputs[name]) for name, t in call.tensors().items())


@each_op
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_fp32_on_the_host(contract, name, monkeypatch):
    use_instruction_set(monkeypatch, name)
    sample = replace(PLAIN, dtype=torch.float32, biases=True)
    assert_conforms(contract, lambda: sample.operands(contract), "cpu")


def test_the_stages_in_turn_are_the_layer():
    whole, parts = PLAIN.operands(gqa.DECODE_LAYER), PLAIN.operands(gqa.DECODE_LAYER)
    parts.query = launch(gqa.QKV_ROPE_CACHE, parts)
    parts.attended = launch(gqa.PAGED_ATTENTION, parts)
    assert torch.equal(launch(gqa.OUTPUT_MLP, parts), launch(gqa.DECODE_LAYER, whole))


def test_the_reference_attends_as_pytorch_does():
    sample = Sample(dtype=torch.float32, contexts=(150,), new_tokens=(150,))
    call = sample.operands(gqa.PAGED_ATTENTION)
    keys, values = (
        cache[call.block_table[0]].flatten(0, 1)[:150].transpose(0, 1)
        for cache in (call.key_cache, call.value_cache)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        call.query.transpose(0, 1), keys, values, is_causal=True, enable_gqa=True
    )
    actual = launch(gqa.PAGED_ATTENTION, call, "reference")
    torch.testing.assert_close(actual, expected.transpose(0, 1).flatten(1))


@each_op
def test_opcheck(contract):
    call = Sample(contexts=(20, 3), new_tokens=(2, 1), page_size=8).operands(contract)
    for name in ("key_cache", "value_cache"):
        if name in contract.names:
            getattr(call, name).nan_to_num_()  # opcheck takes NaN != NaN for a write
    results = torch.library.opcheck(contract.op, tuple(vars(call).values()))
    assert set(results.values()) == {"SUCCESS"}
