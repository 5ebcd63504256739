"""Two ranks against one process, through `patch` and the command line."""

import json
import subprocess
import sys

import pytest
import torch

import torch_pypto
from tests.helpers import deepseek, gated_delta, models, published
from tests.helpers.checkpoints import WRITERS, write
from tests.helpers.models import forced_logits, prompts, rms
from tests.hf.parallel import sharded
from tests.hf.parallel.conftest import TIMEOUT, Ranks
from torch_pypto._hf.architecture import decoder_of

pytestmark = pytest.mark.slow

DENSE, MIXED = ["attention_block", "mlp_block"], ["attention_block", "moe_block"]
LATENT = ["mla_block", "mlp_block", "mla_block", "moe_block"]
HYPER = ["hyper_attention", "hyper_moe_block", "hyper_write"]
BY_EXPERTS = {"ep_size": 2}
IDS, MASK = prompts(22, 9)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def run(model):
    return forced_logits(model, IDS, MASK, 5)


def assert_fused(outcomes, layers, executor="cpu", steps=6, sums=None):
    assert torch.equal(outcomes[0].logits, outcomes[1].logits)
    for outcome in outcomes:
        assert outcome.launches == [(op, executor) for op in (*layers, "lm_head")] * steps
        assert outcome.collectives == (sums or len(layers))


@pytest.mark.parametrize(
    "variant", [{}, models.VARIANTS["llama_biases"], {"dtype": torch.bfloat16}], ids=str
)
def test_a_dense_model_is_halved(variant, ranks, tmp_path):
    plain, whole = models.tiny(**variant), torch_pypto.PagedCache(page_size=16)
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), {}, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, DENSE * 2)
    models.assert_right(outcomes[0].logits, plain, run)
    forced_logits(torch_pypto.patch(plain), IDS, MASK, 5, whole)
    for outcome in outcomes:
        assert outcome.layer_bytes < 0.51 * sharded.layer_bytes(plain)
        assert 2 * outcome.cache_bytes == sharded.cache_bytes(whole)


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("qwen2_moe", MIXED * 2),
        ("glm4_moe", DENSE + MIXED),
        ("deepseek_v2", LATENT),
        ("glm_moe_dsa", ["lightning_indexer", *LATENT]),
    ],
)
def test_the_look_alikes(family, layers, ranks, tmp_path):
    plain = deepseek.tiny(family)
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), BY_EXPERTS, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, layers, sums=4)
    deepseek.assert_right(outcomes[0].logits, plain, run)


@pytest.mark.parametrize(
    ("name", "writer", "plan"), [("qwen3_vl", "fp8", {}), ("kimi_k25", None, BY_EXPERTS)]
)
def test_a_model_with_a_vision_tower(name, writer, plan, ranks, tmp_path):
    oracle = published.write(name, tmp_path, WRITERS.get(writer))
    inputs = published.prompts(oracle, [3, (4, 4), 2], [5])
    expected = oracle(**inputs).logits[:, -1]
    for logits, launches in ranks(sharded.last_logits, tmp_path, plan, inputs):
        assert sum(op.endswith("_block") for op, _ in launches) == 2 * len(
            decoder_of(oracle).layers
        )
        models.assert_close_in_fp32(logits, expected)


def test_on_sim(ranks, tmp_path):
    plain = models.tiny(dtype=torch.bfloat16, num_hidden_layers=1, intermediate_size=256)
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), {}, "sim", IDS, MASK, 1)
    assert_fused(outcomes, DENSE, "sim", 2)
    models.assert_right(outcomes[0].logits, plain, lambda m: forced_logits(m, IDS, MASK, 1))


@pytest.mark.parametrize(
    ("family", "plan", "layers"),
    [
        ("qwen3_moe", BY_EXPERTS, MIXED * 2),
        ("deepseek_v3", BY_EXPERTS, LATENT),
        ("deepseek_v3", {}, LATENT),
        ("deepseek_v32", BY_EXPERTS, LATENT),
    ],
)
def test_latent_attention_by_heads_and_mixtures_by_experts(family, plan, layers, ranks, tmp_path):
    plain = deepseek.tiny(family)
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), plan, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, layers)
    deepseek.assert_right(outcomes[0].logits, plain, run)
    if plan:  # the low-rank projections and the indexer are whole on every rank
        share = 0.51 if family == "qwen3_moe" else 0.8
        assert all(each.layer_bytes < share * sharded.layer_bytes(plain) for each in outcomes)


@pytest.mark.parametrize(
    ("family", "plan", "block"),
    [("qwen3_5_text", {}, "mlp_block"), ("qwen3_next", BY_EXPERTS, "moe_block")],
)
def test_the_delta_rule_between_two_gathers(family, plan, block, ranks, tmp_path):
    plain, recurrent = gated_delta.tiny(family), ["delta_inputs", "delta_output", block]
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), plan, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, [*recurrent, "attention_block", block, *recurrent])
    deepseek.assert_right(outcomes[0].logits, plain, run)
    assert all(each.layer_bytes < 0.52 * sharded.layer_bytes(plain) for each in outcomes)


@pytest.mark.parametrize(
    ("dtype", "plan"),
    [
        (torch.bfloat16, BY_EXPERTS),
        (torch.float32, BY_EXPERTS),
        (torch.float32, {}),
        (torch.float32, BY_EXPERTS | {"tp_plan": {}}),
    ],
    ids=str,
)
def test_hyper_connections_are_written_once_after_the_sum(dtype, plan, ranks, tmp_path):
    plain = deepseek.v4(deepseek.SLIDING, deepseek.HEAVY, deepseek.SPARSE, dtype=dtype)
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), plan, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, [*HYPER * 3, "hyper_head"], sums=3)
    deepseek.assert_right(outcomes[0].logits, plain, run)


def test_int8(ranks, tmp_path):
    exact = run(models.tiny())
    plain = torch_pypto.quantize(models.tiny(), lm_head=True)
    outcomes = ranks(sharded.patched, saved(plain, tmp_path), {}, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, DENSE * 2)
    assert outcomes[0].layer_bytes < 0.55 * sharded.layer_bytes(plain)
    unfused = ranks(sharded.unpatched, tmp_path, IDS, MASK, 5)
    # Each rank scales its own part of a row of activations, so codes differ from one process's.
    for logits in (outcomes[0].logits, unfused[0]):
        assert rms(logits - exact) <= 1.5 * rms(run(plain) - exact)


def test_int8_experts_are_split_with_their_scales(ranks, tmp_path):
    plain = deepseek.tiny("qwen3_moe", num_experts_per_tok=8)  # so that no choice can tip
    exact = run(plain)
    folder = saved(torch_pypto.quantize(plain), tmp_path)
    outcomes = ranks(sharded.patched, folder, BY_EXPERTS, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, MIXED * 2)
    assert outcomes[0].layer_bytes < 0.55 * sharded.layer_bytes(plain)
    assert rms(outcomes[0].logits - exact) <= 1.5 * rms(run(plain) - exact)


def test_v4_in_int8(ranks, tmp_path):
    plain = deepseek.v4(deepseek.HEAVY, num_experts_per_tok=8)  # so that no choice can tip
    exact = run(plain)
    folder = saved(torch_pypto.quantize(plain, lm_head=True), tmp_path)
    outcomes = ranks(sharded.patched, folder, BY_EXPERTS, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, [*HYPER, "hyper_head"], sums=1)
    assert rms(outcomes[0].logits - exact) <= 1.5 * rms(run(plain) - exact)


def test_a_split_that_does_not_divide_is_refused_at_load(ranks, tmp_path):
    folder = saved(models.tiny(num_key_value_heads=3), tmp_path)
    with pytest.raises(ValueError, match="num_key_value_heads is 3, which does not divide among 2"):
        ranks(sharded.load_shard, folder)


@pytest.mark.thorough
def test_when_a_rank_dies_the_other_raises(tmp_path):
    own = Ranks(tmp_path)
    folder = saved(models.tiny(), tmp_path / "model")
    survivor, _ = own.start(sharded.generate_while_a_rank_dies, folder, IDS[:1])
    with pytest.raises(RuntimeError, match="gloo"):
        survivor.result(2 * TIMEOUT)
    own.close()


@pytest.mark.parametrize("is_v4", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_generate_under_torchrun_prints_once(is_v4, tmp_path):
    if is_v4:
        plain = deepseek.v4(deepseek.SLIDING, deepseek.SPARSE)
        plain = write(plain, tmp_path, WRITERS["deepseek_v4"])
    else:
        saved(plain := deepseek.tiny("qwen3_moe"), tmp_path)
    (tokenizer := models.tokenizer()).save_pretrained(tmp_path)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "torch_pypto", "generate", tmp_path, "-", "--max-new-tokens=6", "--json"]
    done = subprocess.run([*torchrun, *command], input="w5 w9", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    expected = plain.generate(torch.tensor([[5, 9]]), max_new_tokens=6)[0, 2:]
    assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)
    assert (result["layers_fused"], result["executors"]) == (2, ["cpu"])
