"""Every op and weight format, at each bucket of tokens and on both sides of the tile rules.

`tests/ops` holds more of the ops' options, and `make emitted` runs those here too.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.executors.ascend.emitted.checks import assert_emitted_code_conforms, cases
from tests.executors.ascend.kernels import (
    test_delta,
    test_hyper,
    test_int8,
    test_latent,
    test_tiles,
)
from tests.helpers.calls import UNSPLIT, sample
from tests.ops.cases.deepseek_v4 import COMPRESSED, HEAVY
from tests.ops.cases.gated_delta import SMALL as DELTA
from tests.ops.cases.gqa import GATED
from tests.ops.cases.moe import MIXTURES
from torch_pypto._ops.families import CONTRACTS, deepseek_v4, gated_delta, gqa, mla, moe
from torch_pypto._ops.samples.gated_delta import DeltaSample, DeltaWidths
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths

SMALL = Widths(hidden=64, heads=4, kv_heads=2, head_dim=64, inner=96, vocab=100)
NARROW = {"hidden": 64, "heads": 2, "q_rank": 32, "kv_rank": 64, "index_heads": 32}
ONE = Sample(SMALL, contexts=(131,), new_tokens=(1,))
FEW_EXPERTS = NARROW | {"experts": 8, "top_experts": 2}


def batch(tokens):
    """Short contexts of several lengths, and one that crosses a page."""
    return (131, *(1 + 7 * i % 40 for i in range(tokens - 1)))


def prompt(tokens):
    return {"contexts": (tokens + 11,), "new_tokens": (tokens,)}


def gqa_sample(contract, tokens, **values):
    packed = contract in (gqa.PREFILL_LAYER, gqa.ATTENTION_BLOCK)
    return Sample(SMALL, **prompt(tokens) if packed else {"contexts": batch(tokens)}, **values)


def delta_step(tokens, **values):
    return replace(DELTA, contexts=batch(tokens), new_tokens=None, **values)


def any_sample(contract, tokens, int8=False):
    if contract in gated_delta.CONTRACTS:
        return delta_step(tokens, int8=int8)
    if contract.name in (*UNSPLIT, "attention_block", "mlp_block"):
        return gqa_sample(contract, tokens, int8=PROJECTIONS if int8 else ())
    widths = FEW_EXPERTS | {"top_k": 16}
    if "query_starts" in contract.names:
        return sample(widths, **prompt(tokens), page_size=32, int8=int8)
    return sample(widths, contexts=batch(tokens), int8=int8)


QUICK = {
    **{name: (each, any_sample(each, 1)) for name, each in CONTRACTS.items()},
    "int8": (gqa.OUTPUT_MLP, gqa_sample(gqa.OUTPUT_MLP, 3, int8=PROJECTIONS)),
    # Each of these was right in the interpreter, and wrong as emitted.
    "delta_front": (
        gated_delta.DELTA_FRONT,
        replace(DELTA, contexts=(131, 2), new_tokens=(67, 2), kept=2),
    ),
    "temporaries of 129 tokens": (gqa.PREFILL_LAYER, gqa_sample(gqa.PREFILL_LAYER, 129)),
    "experts in groups": (moe.MOE_BLOCK, MIXTURES["grouped"]),
    "a gather of states": (
        deepseek_v4.HYPER_ATTENTION,
        replace(COMPRESSED["heavy"], contexts=(32,)),
    ),
    "a product at a cache's end": (gqa.PAGED_ATTENTION, replace(ONE, contexts=(9,), page_size=4)),
}

LAYERS = (gqa.DECODE_LAYER, gqa.PREFILL_LAYER, mla.MLA_BLOCK, moe.OUTPUT_MOE)
WHOLE = (*LAYERS, gqa.LM_HEAD, deepseek_v4.HYPER_ATTENTION, deepseek_v4.HYPER_MOE)
WHOLE += (gated_delta.DELTA_LAYER,)
# The other ops are made of these ones' pieces, so they skip the buckets that differ only in size.
BUCKETS = {
    f"{name}, {tokens} tokens": (each, any_sample(each, tokens))
    for name, each in CONTRACTS.items()
    for tokens in ((4, 16, 17, 33, 128, 260) if each in WHOLE else (16, 129))
}
INT8 = {
    f"{name} in int8, {tokens} tokens": (each, any_sample(each, tokens, int8=True))
    for name, each in CONTRACTS.items()
    if name != "int8_linear" and any(n.endswith("weight_scale") for n in each.names)
    for tokens in ((1, 17, 33, 129) if each in WHOLE else (1,))
}

WIDE_ROWS = {
    f"rows of {n}": (gqa.MLP_BLOCK, Sample(replace(SMALL, hidden=n), contexts=(1, 1)))
    for n in (8192, 8208)
}
ROUTING = {
    f"{count} experts in groups, {tokens} tokens": (
        moe.MOE_BLOCK,
        sample(NARROW | {"experts": count}, contexts=(1,) * tokens, held=range(8)),
    )
    for count, tokens in ((128, 16), (256, 16), (2048, 2))
}
GATES = {
    **{
        f"gated attention, {tokens} tokens": (contract, replace(GATED, **layout))
        for contract, tokens, layout in (
            (gqa.DECODE_LAYER, 1, {"contexts": (131,)}),
            (gqa.ATTENTION_FRONT, 3, {"interleaved": True}),
            (gqa.DECODE_LAYER, 129, {"contexts": batch(129)}),
            (gqa.ATTENTION_FRONT, 9, prompt(9)),
            (gqa.PREFILL_LAYER, 140, prompt(140)),
        )
    },
    **{
        f"a shared expert's gate, {tokens} tokens": (
            moe.OUTPUT_MOE,
            sample(FEW_EXPERTS, contexts=batch(tokens), shared_gate=True, zero_centered=True),
        )
        for tokens in (1, 17)
    },
}
DELTAS = {
    **{name: (gated_delta.DELTA_OUTPUT, each) for name, each in test_delta.EDGES.items()},
    "a packed step": (gated_delta.DELTA_FRONT, DeltaSample(packed=True, in_place=False, wide=True)),
    "a packed prompt": (
        gated_delta.DELTA_LAYER,
        DeltaSample(new_tokens=(140, 1, 64), packed=True, masked=True, dtype=torch.float16),
    ),
    "a prompt of one token": (gated_delta.DELTA_OUTPUT, replace(DELTA, **prompt(1))),
    "a rollback of 64 tokens": (gated_delta.DELTA_OUTPUT, replace(DELTA, **prompt(70), kept=64)),
    "many spans of many heads": (
        gated_delta.DELTA_LAYER,
        DeltaSample(DeltaWidths(64, 2, 64, 16, 16, 4, 96), **prompt(2100)),
    ),
    "100 prompts": (gated_delta.DELTA_LAYER, replace(delta_step(100), new_tokens=(1,) * 100)),
    **{
        f"states of {widths.key_dim} by {widths.value_dim}, {name}": (
            gated_delta.DELTA_OUTPUT,
            DeltaSample(widths, contexts=(9, 1), new_tokens=new_tokens),
        )
        for widths in (DeltaWidths(64, 1, 1, 16, 16, 1), DeltaWidths(64, 1, 2, 112, 80, 3))
        for name, new_tokens in (("a step", None), ("a prompt", (2, 1)))
    },
}
TILES = {
    **GATES,
    **{f"delta rule: {name}": case for name, case in DELTAS.items()},
    **{name: (gqa.PAGED_ATTENTION, each) for name, each in test_tiles.ATTENTION.items()},
    **{f"int8: {name}": case for name, case in test_int8.CASES.items() if name not in CONTRACTS},
    **test_latent.CASES,
    **{name: (deepseek_v4.HYPER_ATTENTION, each) for name, each in test_hyper.LONG.items()},
    **WIDE_ROWS,
    **ROUTING,
    **{
        f"a lone token's experts: {name}": (moe.MOE_BLOCK, replace(each, contexts=(1,)))
        for name, each in {
            "hashed": MIXTURES["hashed"],
            "some held": MIXTURES["some_held"],
            "one": sample(NARROW | {"top_experts": 1}, groups=(1, 1)),
            "forty": sample(NARROW | {"experts": 48, "top_experts": 40}, groups=(1, 1)),
            "wide": sample(FEW_EXPERTS | {"hidden": 4096, "expert_inner": 1536}, groups=(1, 1)),
        }.items()
    },
    "groups ranked by their best": (moe.MOE_BLOCK, MIXTURES["best_of_group"]),
    **{
        f"{name}, {tokens} tokens": (contract, sample(NARROW, **prompt(tokens), **values))
        for name, contract, values in (
            ("neighbours", mla.MLA_FRONT, {"interleaved": True, "deinterleave": False}),
            ("a deinterleaving indexer", mla.LIGHTNING_INDEXER, {"index_deinterleave": True}),
            ("an earlier choice", mla.MLA_FRONT, {"reuses": True}),
        )
        for tokens in (1, 130)
    },
    **{
        f"a choice of {n}": (mla.MLA_FRONT, sample(NARROW | {"top_k": n}, contexts=(n, 9)))
        for n in (1024, 1040)
    },
    **{
        f"a vocabulary of {n}": (gqa.LM_HEAD, Sample(replace(SMALL, vocab=n), contexts=(1,)))
        for n in (6144, 6145, 20011)
    },
    **{
        f"a token of {heads * 512:,} elements, {name}": (
            contract,
            sample(NARROW | widths, **values),
        )
        for heads in (126, 128)
        for name, contract, widths, values in (
            ("all rows", mla.LATENT_ATTENTION, {"heads": heads, "kv_rank": 512, "top_k": 0}, {}),
            ("sparse", mla.MLA_FRONT, {"heads": heads, "kv_rank": 512}, prompt(129)),
            ("V4", deepseek_v4.HYPER_ATTENTION, {"heads": heads, "kv_rank": 512, "rate": 0}, {}),
        )
    },
    "experts of uneven tiles": (
        moe.MOE_BLOCK,
        sample(
            FEW_EXPERTS | {"hidden": 7168, "top_experts": 8},
            int8=True,
            groups=(1, 1),
            contexts=(1,) * 16,
        ),
    ),
    **{
        f"experts of {hidden} columns, {tokens} tokens": (
            contract,
            sample(
                NARROW | {"hidden": hidden, "experts": 200},
                contexts=(1,) * tokens,
                groups=(1, 1),
                held=range(4),
            ),
        )
        for contract, hidden, tokens in (
            (moe.MOE_BLOCK, 2880, 1),
            (moe.MOE_BLOCK, 9040, 17),
        )
    },
    "streams of uneven tiles": (
        deepseek_v4.HYPER_MOE,
        sample(FEW_EXPERTS | {"hidden": 2880}, contexts=(1,)),
    ),
    **{
        f"{heads} KV heads, {tokens} tokens": (
            gqa.ATTENTION_FRONT,
            Sample(Widths(64, heads, heads, head_dim, 64), contexts=batch(tokens)),
        )
        for heads, head_dim, tokens in ((32, 128, 128), (64, 128, 32), (128, 64, 1))
    },
    "given queries of 32 KV heads": (
        gqa.PAGED_ATTENTION,
        Sample(Widths(64, 32, 32, 128, 64), contexts=batch(128)),
    ),
    "a softmax of uneven tiles": (
        gqa.PAGED_ATTENTION,
        Sample(Widths(heads=32, kv_heads=8, head_dim=64), contexts=(1100, 3)),
    ),
    "a long batch after many short ones": (
        mla.MLA_FRONT,
        sample(NARROW | {"top_k": 0}, **prompt(1100)),
    ),
    "deep projections": (gqa.OUTPUT_MLP, Sample(Widths(hidden=1104, heads=4, inner=4400))),
    "the deepest projection": (gqa.MLP_BLOCK, Sample(replace(SMALL, inner=65520), contexts=(1,))),
    "a router that is split along its depth": (
        moe.MOE_BLOCK,
        sample(
            FEW_EXPERTS | {"hidden": 41216, "expert_inner": 16, "inner": 0},
            contexts=(1,),
            groups=(1, 1),
        ),
    ),
    "V4's output group, split along its depth": (
        deepseek_v4.HYPER_ATTENTION,
        sample(NARROW | {"heads": 96, "kv_rank": 512, "o_groups": 1, "rate": 0}, contexts=(9,)),
    ),
    "V4's queries, split along their depth": (
        deepseek_v4.HYPER_ATTENTION,
        sample(NARROW | {"q_rank": 5376, "rate": 0}, contexts=(9,)),
    ),
    "streams of two mixing tasks": (deepseek_v4.HYPER_HEAD, sample({"hidden": 528})),
    "as many experts as columns": (
        moe.MOE_BLOCK,
        sample(NARROW | {"experts": 64, "inner": 0}, residual=False, held=range(16)),
    ),
    "a long prompt without an indexer": (
        deepseek_v4.HYPER_ATTENTION,
        sample(NARROW | HEAVY, **prompt(140), page_size=16, dtype=torch.float16),
    ),
}


def test_the_quick_cases_have_every_op():
    assert {contract.name for contract, _ in QUICK.values()} == set(CONTRACTS)


@cases(QUICK, BUCKETS | INT8 | TILES)
def test_matches_the_reference(contract, sample):
    assert_emitted_code_conforms(contract, sample)


@pytest.mark.thorough
def test_the_most_sinkhorn_steps():
    call = sample(FEW_EXPERTS).operands(deepseek_v4.HYPER_MOE)
    call.sinkhorn_steps = 32
    assert_emitted_code_conforms(deepseek_v4.HYPER_MOE, SimpleNamespace(operands=lambda _: call))
