"""Two ranks against one process, through the backend."""

import pytest
import torch

from tests.helpers import deepseek, gated_delta, models
from tests.helpers.models import forced_logits, prompts, rms
from tests.hf.parallel import sharded
from torch_pypto import quantize

pytestmark = pytest.mark.slow

IDS, MASK = prompts(14, 9)
STEPS, BY_EXPERTS = 3, {"ep_size": 2}
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def run(model):
    return forced_logits(model, IDS, MASK, STEPS)


@pytest.fixture
def split(ranks, tmp_path):
    def logits(model, ops, plan=None, cache="static", dynamic=None, sums=2, gathers=0):
        model.save_pretrained(tmp_path)
        outcomes = ranks(sharded.compiled, tmp_path, plan or {}, cache, dynamic, IDS, MASK, STEPS)
        for found, launches, collectives in outcomes:
            assert torch.equal(found, outcomes[0][0])
            assert launches == [(op, "cpu") for op in (*ops, "lm_head")]
            # One each for the embedding and the LM head, which a tensor plan splits too.
            ends = 0 if plan and plan.get("tp_plan") == {} else 2
            assert collectives == sums * model.config.num_hidden_layers + gathers + ends
        return outcomes[0][0]

    return logits


def test_a_dense_model_with_biases_in_bf16(split):
    plain = models.tiny(dtype=torch.bfloat16, attention_bias=True, tie_word_embeddings=True)
    actual = split(plain, ["attention_block", "mlp_block"] * 2, cache="dynamic", dynamic=True)
    models.assert_right(actual, plain, run)


@pytest.mark.parametrize(
    ("family", "plan", "experts", "ops"),
    [
        pytest.param(
            "qwen3_moe",
            BY_EXPERTS,
            "batched_mm",
            ["attention_block", "moe_block"],
            marks=pytest.mark.thorough,
        ),
        ("deepseek_v32", BY_EXPERTS, "grouped_mm", ["mla_block", "moe_block"]),
        pytest.param(
            "deepseek_v3",
            {},
            "grouped_mm",
            ["mla_block", "moe_block", "mlp_block"],
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_latent_attention_by_heads_and_mixtures_by_experts(family, plan, experts, ops, split):
    plain = deepseek.tiny(family, **ONE_LAYER)
    deepseek.assert_right(split(plain, ops, plan | {"experts": experts}), plain, run)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("plan", "dtype", "blocks"),
    [
        pytest.param(BY_EXPERTS, torch.float32, ["moe"], id="fp32"),
        pytest.param(BY_EXPERTS, torch.bfloat16, ["moe"], id="bf16"),
        pytest.param({}, torch.float32, ["moe", "mlp"], id="only_shared"),
        pytest.param(BY_EXPERTS | {"tp_plan": {}}, torch.float32, ["moe", "mlp"], id="only_routed"),
    ],
)
def test_hyper_connections_are_written_once_after_the_sum(plan, dtype, blocks, split):
    plain = deepseek.v4(deepseek.SLIDING, dtype=dtype)
    ops = ["hyper_attention", *(f"hyper_{x}_block" for x in blocks), "hyper_write", "hyper_head"]
    deepseek.assert_right(split(plain, ops, plan, sums=1), plain, run)


@pytest.mark.thorough
@pytest.mark.parametrize("has_experts", [False, True])
def test_int8(has_experts, split):
    if has_experts:  # all are chosen, since int8's own error is enough to tip a choice
        plain = deepseek.tiny("deepseek_v3", num_experts_per_tok=8, topk_group=2, **ONE_LAYER)
        how = ["mla_block", "moe_block"], BY_EXPERTS
    else:
        plain, how = models.tiny(num_hidden_layers=1), (["attention_block", "mlp_block"], {})
    exact = run(plain)
    actual = split(quantize(plain, lm_head=True), *how)
    # Each rank scales its own part of a row of activations, so codes differ from one process's.
    assert rms(actual - exact) <= 1.5 * rms(run(plain) - exact)


HYBRID = {"num_hidden_layers": 2, "layer_types": [gated_delta.LINEAR, gated_delta.FULL]}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("family", "plan", "blocks", "sums"),
    [
        ("qwen3_5_text", {}, ["mlp_block"], 2),
        ("qwen3_5_moe_text", {}, ["mlp_block", "moe_block"], 2),
        ("qwen3_next", BY_EXPERTS, ["mlp_block", "moe_block"], 3),
    ],
)
def test_a_recurrence_gathers_its_inputs_at_once(family, plan, blocks, sums, split):
    plain = gated_delta.tiny(family, **HYBRID)
    ops = ["delta_inputs", "delta_output", *blocks, "attention_block", *blocks]
    # Two gathers stand where attention has one sum.
    models.assert_right(split(plain, ops, plan, sums=sums, gathers=1), plain, run)
