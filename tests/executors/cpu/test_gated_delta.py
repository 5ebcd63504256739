"""Odd shapes, edges and bad indices of Gated DeltaNet. `make sanitize` runs these under ASan."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.helpers.calls import (
    INSTRUCTION_SETS,
    assert_conforms,
    assert_index_refused,
    changed,
    launch,
    use_instruction_set,
)
from torch_pypto._ops.families import gated_delta, gqa
from torch_pypto._ops.families.gated_delta import DELTA_FRONT, DELTA_LAYER, DELTA_OUTPUT
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths

NARROW = DeltaWidths(hidden=24, key_heads=1, value_heads=2, key_dim=20, value_dim=18, inner=16)
THREE = DeltaSample(NARROW, contexts=(9, 9, 9), new_tokens=(3, 1, 2), kept=2, in_place=False)


def odd_sample(seed):
    rng = random.Random(seed)
    key_heads, contexts = rng.randint(1, 3), [rng.randint(1, 12) for _ in range(rng.randint(1, 5))]
    return DeltaSample(
        DeltaWidths(
            hidden=rng.randint(17, 90),
            key_heads=key_heads,
            value_heads=key_heads * rng.randint(1, 3),
            key_dim=rng.choice([9, 16, 37, 70]),
            value_dim=rng.choice([7, 16, 41, 64, 83, 130]),
            taps=rng.randint(1, 5),
            inner=rng.randint(17, 90),
        ),
        dtype=(torch.bfloat16, torch.float16, torch.float32)[seed % 3],
        contexts=tuple(contexts),
        new_tokens=rng.choice([None, *[tuple(rng.randint(1, n) for n in contexts)] * 2]),
        packed=rng.random() < 0.5,
        in_place=rng.random() < 0.5,
        kept=rng.choice([1, 1, 2, 5]),
        masked=rng.random() < 0.3,
        zero_centered=rng.random() < 0.5,
        wide=rng.random() < 0.5,
        int8=seed % 5 == 4,
        seed=seed,
    )


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("seed", range(16))
def test_odd_shapes(seed, name, monkeypatch, threads):
    use_instruction_set(monkeypatch, name)
    threads(1 + seed % 4)
    for contract in gated_delta.CONTRACTS:
        assert_conforms(contract, partial(odd_sample(seed).operands, contract), "cpu")


@pytest.mark.parametrize(
    ("new_tokens", "kept"),
    [((300, 0, 230, 1), 1), ((256, 3), 2), ((258, 2), 5)],
    ids=["each_chunk_ends_within_a_sequence", "one_ends_with_the_chunk", "kept_across_the_end"],
)
def test_sequences_around_the_end_of_a_chunk(new_tokens, kept, threads):
    threads(3)
    sample = DeltaSample(
        NARROW, contexts=(400,) * len(new_tokens), new_tokens=new_tokens, kept=kept
    )
    assert_conforms(DELTA_OUTPUT, partial(sample.operands, DELTA_OUTPUT), "cpu")


@pytest.mark.parametrize(
    ("states_from", "states_to"),
    [
        ([0, 0, 0], [[1, 2], [3, -1], [4, 5]]),
        ([0, -1, 2], [[-1, 0], [1, 0], [-1, -1]]),
        ([0, 1, 2], [[3, 3], [1, 2], [4, 2]]),
    ],
    ids=["all_read_one", "some_write_nothing", "columns_past_a_sequences_tokens"],
)
def test_slots_that_do_not_clash(states_from, states_to, threads):
    threads(4)

    def make():
        call = THREE.operands(DELTA_LAYER)
        for cache in (call.conv_cache, call.recurrent_cache):
            cache.normal_(generator=torch.Generator().manual_seed(0))
        slots = {"states_from": torch.tensor(states_from), "states_to": torch.tensor(states_to)}
        return changed(call, **slots)

    assert_conforms(DELTA_LAYER, make, "cpu")


@pytest.mark.parametrize("executor", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("name", "index", "value", "why"),
    [
        ("states_from", 1, 10, "the caches have 10 slots"),
        ("states_from", 2, -2, "the caches have 10 slots"),
        ("states_to", (2, 1), 10, "the caches have 10 slots"),
        ("states_to", (0, 0), -2, "the caches have 10 slots"),
        ("states_to", (2, 1), 4, "sequence 0 writes that slot"),
        ("states_from", 0, 8, "sequence 2 writes that slot"),
        ("states_from", 2, 3, "sequence 0 writes that slot"),
        ("query_starts", 0, 1, "it must rise"),
        ("query_starts", 2, 2, "it must rise"),
        ("query_starts", 3, 5, "it must rise"),
    ],
)
def test_a_bad_index_is_named_and_nothing_is_written(name, index, value, why, executor):
    slots = {"states_from": torch.arange(3), "states_to": torch.arange(3, 9).view(3, 2)}
    call = changed(THREE.operands(DELTA_LAYER), **slots)
    getattr(call, name)[index] = value
    message = rf"^{name}\[{str(index).strip('()')}\] is {value}, but {why}"
    assert_index_refused(DELTA_LAYER, call, message, executor)


def test_states_and_a_kernel_with_gaps_are_used_in_place():
    call, dense = THREE.operands(DELTA_LAYER), THREE.operands(DELTA_LAYER)
    names = "conv_kernel", "conv_cache", "recurrent_cache"
    wide = {name: torch.nn.functional.pad(getattr(call, name), (0, 3), value=7) for name in names}
    out = launch(DELTA_LAYER, changed(call, **{name: x[..., :-3] for name, x in wide.items()}))
    assert torch.equal(out, launch(DELTA_LAYER, dense))
    for name, x in wide.items():
        assert torch.equal(x[..., :-3].nan_to_num(), getattr(dense, name).nan_to_num())
        assert (x[..., -3:] == 7).all()


def test_the_stages_in_turn_are_the_layer():
    whole, front, split = (THREE.operands(DELTA_LAYER) for _ in range(3))
    front.attended = launch(DELTA_FRONT, front)
    assert torch.equal(launch(gqa.OUTPUT_MLP, front), launch(DELTA_LAYER, whole))
    split.projected = launch(gated_delta.DELTA_INPUTS, split)
    launch(DELTA_OUTPUT, split)
    assert torch.equal(split.recurrent_cache.nan_to_num(), whole.recurrent_cache.nan_to_num())


@pytest.mark.parametrize("count", [2, 5, 9])
def test_any_team_gives_the_same_bits(count, threads):
    sample = replace(THREE, widths=DeltaWidths())
    alone = launch(DELTA_LAYER, sample.operands(DELTA_LAYER))
    threads(count)
    call = sample.operands(DELTA_LAYER)
    assert all(torch.equal(launch(DELTA_LAYER, call), alone) for _ in range(10))
