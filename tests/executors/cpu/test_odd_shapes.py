"""Seeded odd shapes on every instruction set. `make sanitize` runs these under ASan and UBSan."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.helpers.adapters import Adapted
from tests.helpers.calls import INSTRUCTION_SETS, assert_conforms, launch, use_instruction_set
from torch_pypto._ops.families import gqa, mla
from torch_pypto._ops.samples.deepseek import DeepseekSample, DeepseekWidths
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths


def odd_sample(seed):
    rng = random.Random(seed)
    kv_heads, contexts = rng.randint(1, 3), [rng.randint(1, 300) for _ in range(rng.randint(1, 7))]
    sample = Sample(
        Widths(
            hidden=rng.randint(17, 150),
            heads=kv_heads * rng.randint(1, 5),
            kv_heads=kv_heads,
            head_dim=rng.choice([10, 18, 32, 46, 64, 80, 128, 162]),
            inner=rng.randint(17, 150),
            vocab=rng.randint(9, 300),
        ),
        dtype=rng.choice([torch.bfloat16, torch.float16, torch.float32]),
        contexts=tuple(contexts),
        new_tokens=tuple(rng.choice([1, rng.randint(1, n)]) for n in contexts),
        page_size=rng.choice([1, 7, 32, 128, 333]),
        head_major=rng.random() < 0.5,
        norms=rng.random() < 0.5,
        biases=rng.random() < 0.5,
        masked=rng.random() < 0.3,
        window=rng.choice([0, 0, 1, 45]),
        interleaved=rng.random() < 0.5,
        seed=seed,
    )
    if seed % 3 != 1:
        return sample
    rope_dim = 2 * rng.randint(1, sample.widths.head_dim // 2)
    return replace(sample, rope_dim=rope_dim, zero_centered=seed % 2 == 0, q_gated=True)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("seed", range(24))
def test_odd_shapes(seed, name, monkeypatch, threads):
    use_instruction_set(monkeypatch, name)
    threads(1 + seed % 4)
    sample = odd_sample(seed)
    for contract in gqa.CONTRACTS:
        assert_conforms(contract, lambda contract=contract: sample.operands(contract), "cpu")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("seed", range(8))
def test_odd_shapes_in_int8(seed, name, monkeypatch, threads):
    use_instruction_set(monkeypatch, name)
    threads(1 + seed % 4)
    int8 = tuple(random.Random(seed).sample(PROJECTIONS, len(PROJECTIONS) - seed // 2))
    sample = replace(odd_sample(seed), int8=int8, norm_biases=seed % 3 == 0)
    for contract in gqa.CONTRACTS:
        assert_conforms(contract, lambda contract=contract: sample.operands(contract), "cpu")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("seed", range(6))
def test_odd_shapes_with_adapters(seed, name, monkeypatch, threads):
    use_instruction_set(monkeypatch, name)
    threads(1 + seed % 4)
    ranks, dtypes = random.Random(seed).sample(range(1, 50), 7), (torch.float32, None)[seed % 2 :]
    sample = Adapted(odd_sample(seed), ranks=ranks, dtypes=dtypes)
    for contract in (gqa.PREFILL_LAYER, gqa.LM_HEAD):
        assert_conforms(contract, partial(sample.operands, contract), "cpu")
    widths = DeepseekWidths(heads=3, kv_rank=21 + seed, plain_dim=13, value_dim=19, top_k=0)
    latent = Adapted(DeepseekSample(widths, contexts=(5, 2)), ranks=ranks, dtypes=dtypes)
    assert_conforms(mla.LATENT_ATTENTION, partial(latent.operands, mla.LATENT_ATTENTION), "cpu")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("inner", [45, 96])  # rows of whole blocks are widened in another way
def test_batches_around_the_edges_of_a_band(inner, dtype, name, monkeypatch, threads):
    use_instruction_set(monkeypatch, name)
    threads(3)
    for batch in (8, 9, 12, 13, 16, 17, 29, 257):
        sample = Sample(Widths(77, 2, 1, 18, inner, vocab=61), dtype, (2,) * batch, page_size=2)
        for contract in (gqa.DECODE_LAYER, gqa.LM_HEAD):
            assert_conforms(contract, partial(sample.operands, contract), "cpu")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_long_enough_to_go_by_in_slices(dtype, name, monkeypatch, threads):
    use_instruction_set(monkeypatch, name)
    threads(2)
    sample = Sample(Widths(6301, 1, 1, 2, 2, vocab=107), dtype, (1,) * 37, page_size=1)
    assert_conforms(gqa.LM_HEAD, partial(sample.operands, gqa.LM_HEAD), "cpu")


@pytest.mark.parametrize("count", [2, 5, 8, 9])
def test_a_team_that_waits_gives_the_same_bits_every_time(count, threads):
    """More threads than cores tire of spinning at a barrier, and more than eight never spin."""
    threads(count)
    call = Sample().operands(gqa.DECODE_LAYER)
    first = launch(gqa.DECODE_LAYER, call)
    assert all(torch.equal(launch(gqa.DECODE_LAYER, call), first) for _ in range(20))


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_is_read_and_rounded_as_pytorch_does(dtype, name, monkeypatch):
    """The result is hidden + down_bias, since all the weights are zero."""
    use_instruction_set(monkeypatch, name)
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)
    values = values[values.abs() < 1e18]  # whose squares are finite
    hidden = values[: len(values) // 64 * 64].view(-1, 64)
    call = Sample(Widths(64, 1, 1, 2, 2), dtype, (1,) * len(hidden), page_size=1, biases=True)
    call = call.operands(gqa.OUTPUT_MLP)
    call.o_weight.zero_(), call.o_bias.zero_(), call.down_weight.zero_()
    call.hidden, call.down_bias[:8] = hidden, 0
    expected = (hidden.float() + call.down_bias.float()).to(dtype)
    assert torch.equal(launch(gqa.OUTPUT_MLP, call), expected)


def test_an_unknown_instruction_set_lists_the_known_ones(monkeypatch):
    use_instruction_set(monkeypatch, "sse9")
    with pytest.raises(ValueError, match=r"TORCH_PYPTO_CPU is 'sse9', .* portable"):
        launch(gqa.LM_HEAD, Sample().operands(gqa.LM_HEAD))
