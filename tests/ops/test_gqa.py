"""What holds of the ops of grouped-query attention, beyond matching their references."""

import pytest
import torch

from tests.helpers.calls import assert_conforms, bits, changed, launch, on_kernels
from tests.ops.cases.gqa import PLAIN
from torch_pypto._ops.families import gqa
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._ops.tolerance import TOLERANCE, error

LAYERS = (gqa.DECODE_LAYER, gqa.PREFILL_LAYER)


@on_kernels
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


def test_the_stages_in_turn_are_the_layer():
    whole, parts = PLAIN.operands(gqa.DECODE_LAYER), PLAIN.operands(gqa.DECODE_LAYER)
    parts.query = launch(gqa.QKV_ROPE_CACHE, parts)
    parts.attended = launch(gqa.PAGED_ATTENTION, parts)
    assert torch.equal(launch(gqa.OUTPUT_MLP, parts), launch(gqa.DECODE_LAYER, whole))


def test_the_blocks_in_turn_are_the_layer():
    sample = Sample(dtype=torch.float32)
    whole, parts = sample.operands(gqa.DECODE_LAYER), sample.operands(gqa.DECODE_LAYER)
    parts.hidden = launch(gqa.ATTENTION_BLOCK, parts)
    assert torch.equal(launch(gqa.MLP_BLOCK, parts), launch(gqa.DECODE_LAYER, whole))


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
