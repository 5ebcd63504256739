"""Odd shapes and edges of the ops of `moe`, `mla` and `deepseek_v4`."""

import random

import pytest
import torch

from tests.helpers.calls import (
    INSTRUCTION_SETS,
    assert_conforms,
    changed,
    launch,
    sample,
    use_instruction_set,
)
from tests.ops.cases import CASES
from torch_pypto._ops.families import deepseek_v4, mla, moe
from torch_pypto._ops.operands import SPECS, Kind

DEEPSEEK = (*mla.CONTRACTS, *moe.CONTRACTS, *deepseek_v4.CONTRACTS)


def by_name(contract):
    return contract.name


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    use_instruction_set(monkeypatch, request.param)


def conforms(contract, drawn, edit=lambda call: None):
    def make():
        call = drawn.operands(contract)
        edit(call)
        return call

    assert_conforms(contract, make, "cpu")


def odd_sample(seed, contract):
    rng, is_hyper = random.Random(seed), contract in deepseek_v4.CONTRACTS
    rope_dim, o_groups = rng.choice([2, 6, 18, 32]), rng.randint(1, 3)
    groups, size = rng.randint(1, 4), rng.randint(2, 9)
    top_groups, first = rng.randint(1, groups), rng.randrange(groups * size)
    widths = {
        "hidden": rng.randint(17, 90),
        "heads": o_groups * rng.choice([1, 2, 7, 23]),
        "q_rank": rng.choice([19, 40, 19 if is_hyper else 0]),
        "kv_rank": rope_dim + rng.randint(7, 70),
        "rope_dim": rope_dim,
        "plain_dim": rng.randint(1, 40),
        "value_dim": rng.randint(5, 40),
        "index_heads": rng.choice([9, 16, 35]),
        "index_dim": rope_dim + rng.randint(7, 50),
        "top_k": rng.choice([3, 7, 1000, 5 if contract is mla.LIGHTNING_INDEXER else 0]),
        "experts": groups * size,
        "top_experts": rng.randint(1, min(top_groups * size, 4)),
        "expert_inner": rng.randint(9, 70),
        "inner": rng.choice([45 if contract is deepseek_v4.HYPER_MLP_BLOCK else 0, 45]),
        "streams": rng.randint(1, 5),
        "window": rng.choice([1, 9, 70]),
        "rate": rng.choice([0, 1, 3, 4]),
        "overlap": rng.random() < 0.5,
        "o_groups": o_groups,
        "o_rank": o_groups * rng.randint(9, 30),
    }
    # The first sequence closes a group at any of these rates, and crosses a chunk now and then.
    contexts = [12 * rng.randint(6, 12), *(rng.randint(1, 150) for _ in range(rng.randint(2, 5)))]
    # At int8's tolerance most of so few tokens could be at a near tie, so none has a choice.
    if int8 := seed % 4 == 3 and contract is not deepseek_v4.HYPER_ATTENTION:
        widths["top_k"] = widths["top_k"] and 1000
    return sample(
        widths,
        dtype=[torch.bfloat16, torch.float16, torch.float32][seed % 3],
        contexts=tuple(contexts),
        new_tokens=(rng.choice([9, 70]), *(rng.randint(1, min(n, 3)) for n in contexts[1:])),
        page_size=rng.choice([1, 7, 32, 333]),
        entry_page_size=rng.choice([1, 5, 64]),
        wide=rng.random() < 0.5,
        biases=rng.random() < 0.5,
        masked=rng.random() < 0.3,
        deinterleave=rng.random() < 0.5,
        index_shift=rng.choice([0, 0, 2]) if widths["top_k"] else 0,
        int8=int8,
        scoring=rng.choice(list(moe.SCORINGS)),
        groups=(top_groups, groups),
        hashed=int8 or rng.random() < 0.2,
        held=rng.choice([None, range(first, rng.randint(first + 1, groups * size))]),
        swiglu_limit=rng.choice([None, 0.7]),
        residual=rng.random() < 0.5,
        seed=seed,
    )


@pytest.mark.parametrize("seed", range(12))
def test_odd_shapes(seed, instruction_set, threads):
    threads(1 + seed % 4)
    for contract in DEEPSEEK:
        conforms(contract, odd_sample(seed, contract))


@pytest.mark.parametrize(
    "contract", [moe.OUTPUT_MOE, deepseek_v4.HYPER_MOE, deepseek_v4.HYPER_HEAD], ids=by_name
)
def test_more_tokens_than_a_chunk(contract, threads):
    threads(3)
    conforms(contract, sample(contexts=(1,) * 300, page_size=1, dtype=torch.float32))


def test_a_long_context_is_split_over_threads(threads):
    threads(4)
    drawn = sample({"top_k": 300}, contexts=(3000,), dtype=torch.float32)
    conforms(mla.MLA_FRONT, drawn)
    conforms(deepseek_v4.HYPER_ATTENTION, drawn)


@pytest.mark.parametrize("case", ["mla_block-shifted", "hyper_attention-sparse"])
def test_a_padding_token_writes_nothing_and_sees_nothing(case):
    def pad(call):
        for name in set(call.tensors()) & {"slots", "index_slots"}:
            getattr(call, name)[1] = -1
        for name in set(call.tensors()) & {"lengths", "index_lengths", "counts"}:
            getattr(call, name)[1] = 0

    conforms(*CASES[case], pad)


@pytest.mark.parametrize(
    "case",
    ["mla_block-shifted", "latent_attention-ragged", "output_moe-int8", "hyper_moe-hashed"],
)
def test_every_tensor_may_be_a_view_and_indices_int64(case):
    def spread(call):
        for name, tensor in call.tensors().items():
            is_index = SPECS[name].kind is Kind.INDEX
            padded = torch.nn.functional.pad(tensor.long() if is_index else tensor, (3, 2))
            view = torch.stack([padded, padded], -1 if is_index else 0)
            setattr(call, name, view[..., 3:-2, 0] if is_index else view[1, ..., 3:-2])

    conforms(*CASES[case], spread)


@pytest.mark.parametrize(
    ("case", "name"),
    [("latent_attention-ragged", "selected"), ("mla_front-shifted", "index_positions")],
)
def test_positions_out_of_range_are_ignored(case, name):
    contract, drawn = CASES[case]
    call = drawn.operands(contract)
    wild, absent = (getattr(call, name).long().clone() for _ in range(2))
    for first, position in enumerate([-7, 10**6, 2**32 + 5, -(2**62)]):
        wild[:, first::8], absent[:, first::8] = position, -1
    expected = launch(contract, changed(call, **{name: absent}))
    assert torch.equal(launch(contract, changed(call, **{name: wild})), expected)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0])
def test_scores_that_cannot_be_ranked_still_select_what_is_seen(value, instruction_set):
    call = sample().operands(mla.LIGHTNING_INDEXER)
    call.index_head_weight.fill_(value)
    selected = launch(mla.LIGHTNING_INDEXER, call)
    for row, length in zip(selected, call.lengths.tolist(), strict=True):
        chosen = row[row != -1].tolist()
        assert len(set(chosen) & set(range(length))) == len(chosen) == min(length, call.top_k)


@pytest.mark.parametrize(
    "case", ["output_moe-grouped", "output_moe-softmax", "hyper_moe-ranked", "mla_block-shifted"]
)
def test_a_token_of_nans_spoils_only_itself(case, instruction_set):
    contract, drawn = CASES[case]
    clean, spoiled = drawn.operands(contract), drawn.operands(contract)
    getattr(spoiled, contract.names[0])[0] = torch.nan
    out = launch(contract, spoiled)
    assert out[0].isnan().all()
    assert torch.equal(out[1:], launch(contract, clean)[1:])
