"""Published models' widths, with random weights."""

from dataclasses import replace

import pytest
import torch

from tests.executors.ascend.emitted.checks import assert_emitted_code_conforms, cases
from tests.executors.ascend.emitted.ops import batch, prompt
from tests.helpers.calls import sample
from torch_pypto._executors.ascend.npu import workspace
from torch_pypto._ops.families import deepseek_v4, gated_delta, gqa, mla, moe
from torch_pypto._ops.samples.gated_delta import DeltaSample
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample
from torch_pypto._ops.samples.making import Coding
from torch_pypto._ops.weights import FP4, FP8, UINT4
from torch_pypto._tools.simulate.families import PRESETS

QWEN3 = {size: PRESETS[f"qwen3-{size}"].widths for size in ("0.6b", "8b", "14b", "32b")}
SHARD = replace(QWEN3["32b"], heads=8, kv_heads=1, inner=3200)
V32 = {
    "hidden": 7168,
    "heads": 128,
    "q_rank": 1536,
    "kv_rank": 512,
    "rope_dim": 64,
    "plain_dim": 128,
    "value_dim": 128,
    "index_heads": 64,
    "index_dim": 128,
    "top_k": 2048,
    "experts": 256,
    "top_experts": 8,
    "expert_inner": 2048,
    "inner": 2048,
}
V4 = {
    "hidden": 4096,
    "heads": 64,
    "q_rank": 1024,
    "kv_rank": 512,
    "rope_dim": 64,
    "window": 128,
    "index_heads": 64,
    "index_dim": 128,
    "top_k": 512,
    "o_groups": 8,
    "o_rank": 8192,
    "experts": 256,
    "top_experts": 6,
    "expert_inner": 2048,
    "inner": 2048,
}
HCA = V4 | {"rate": 128, "overlap": False, "top_k": 0}
A3B = {"hidden": 2048, "heads": 32, "value_dim": 128, "experts": 128, "top_experts": 8}
A3B |= {"expert_inner": 768, "inner": 0}
GROUPS = (2304, 7, 128, 1025)
QWEN3_5 = {size: PRESETS[f"qwen3.5-{size}"] for size in ("27b", "35b-a3b", "397b-a17b")}


def gated(size, **values):
    widths = QWEN3_5[size].attention.widths
    return Sample(widths, rope_dim=64, zero_centered=True, q_gated=True, **values)


CASES = {
    "Qwen3.5-27B, delta": (
        gated_delta.DELTA_LAYER,
        DeltaSample(QWEN3_5["27b"].delta, contexts=batch(16), in_place=False),
    ),
    "Qwen3.5-27B, the delta rule of a prompt": (
        gated_delta.DELTA_OUTPUT,
        DeltaSample(replace(QWEN3_5["27b"].delta, hidden=640), **prompt(140)),
    ),
    "Qwen3.5-27B, attention": (gqa.DECODE_LAYER, gated("27b", contexts=(1100,))),
    "Qwen3-Next's delta front, int8": (
        gated_delta.DELTA_FRONT,
        DeltaSample(QWEN3_5["35b-a3b"].delta, contexts=(9,), packed=True, int8=True),
    ),
    "Qwen3.5-35B's attention, a prompt": (gqa.ATTENTION_FRONT, gated("35b-a3b", **prompt(140))),
    "Qwen3.5-397B's attention": (gqa.ATTENTION_FRONT, gated("397b-a17b", contexts=batch(16))),
    "Qwen3.5-397B's delta rule, a rank": (
        gated_delta.DELTA_OUTPUT,
        DeltaSample(replace(QWEN3_5["397b-a17b"].delta, hidden=512)),
    ),
    "Qwen3-0.6B": (gqa.DECODE_LAYER, Sample(QWEN3["0.6b"], contexts=(1100,))),
    "Qwen3-0.6B's head": (gqa.LM_HEAD, Sample(QWEN3["0.6b"], contexts=(1,))),
    "Qwen3-14B, batch 16": (gqa.DECODE_LAYER, Sample(QWEN3["14b"], contexts=batch(16))),
    "Qwen3-14B, int8": (
        gqa.DECODE_LAYER,
        Sample(QWEN3["14b"], contexts=(1100,), int8=PROJECTIONS),
    ),
    "Qwen3-14B, AWQ": (
        gqa.DECODE_LAYER,
        Sample(QWEN3["14b"], contexts=(1100,), coding=Coding(UINT4, 128, torch.float16)),
    ),
    "V3.2 in FP8, a rank": (mla.MLA_BLOCK, sample(V32 | {"heads": 16}, coding=Coding(FP8, 128))),
    "V4-Flash's experts in FP4": (
        deepseek_v4.HYPER_MOE_BLOCK,
        sample(V4 | {"experts": 8}, contexts=(1,), groups=(1, 1), coding=Coding(FP4, 32)),
    ),
    "Qwen3-32B": (gqa.DECODE_LAYER, Sample(QWEN3["32b"], contexts=(1100,))),
    "Qwen3-32B, a rank's attention": (gqa.ATTENTION_BLOCK, Sample(SHARD)),
    "Qwen3-30B-A3B's experts": (
        moe.OUTPUT_MOE,
        sample(A3B, contexts=(1,) * 16, scoring="softmax", groups=(1, 1), held=range(32)),
    ),
    "V3's front": (mla.MLA_FRONT, sample(V32 | {"top_k": 0}, contexts=(1100, 5))),
    "V3.2's front": (mla.MLA_FRONT, sample(V32, contexts=(2048, 5, 130))),
    "V3.2 in int8, a rank": (mla.MLA_BLOCK, sample(V32 | {"heads": 16}, int8=True)),
    "V3's experts": (
        moe.MOE_BLOCK,
        sample(V32, contexts=(1,) * 16, groups=(4, 8), held=range(8, 14), int8=True),
    ),
    "V4-Flash, HCA": (deepseek_v4.HYPER_ATTENTION, sample(HCA, contexts=GROUPS)),
    "V4-Flash, CSA": (
        deepseek_v4.HYPER_ATTENTION,
        sample(V4, contexts=GROUPS, entry_page_size=128),
    ),
    "V4-Flash's experts": (
        deepseek_v4.HYPER_MOE,
        sample(V4 | {"experts": 8}, scoring="sqrt_softplus", groups=(1, 1), swiglu_limit=10.0),
    ),
}


@cases({}, CASES)
def test_matches_the_reference(contract, sample):
    assert_emitted_code_conforms(contract, sample)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("contract", "tokens", "megabytes"),
    [(gqa.DECODE_LAYER, {"contexts": (1100,)}, 20), (gqa.PREFILL_LAYER, prompt(200), 300)],
    ids=["a step", "a prompt"],
)
def test_qwen3_8b_and_its_workspace(contract, tokens, megabytes, monkeypatch):
    monkeypatch.setattr(workspace, "_by_stream", {})
    assert_emitted_code_conforms(contract, Sample(QWEN3["8b"], **tokens))
    (memory,) = workspace._by_stream.values()
    assert len(memory) <= megabytes * 1e6
