"""Each rank loads its part of a quantised checkpoint."""

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import deepseek, gated_delta, models
from tests.helpers.checkpoints import WRITERS, write
from tests.helpers.models import assert_close_in_fp32
from tests.hf.parallel import sharded
from tests.hf.parallel.test_patch import (
    BY_EXPERTS,
    DENSE,
    HYPER,
    IDS,
    LATENT,
    MASK,
    MIXED,
    assert_fused,
    run,
)
from torch_pypto._hf.quantization.loading import load

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("awq", "gptq_act_order") else thorough)
        for name in sorted(WRITERS.keys() - {"deepseek_v4"})
    ],
)
def test_qwen3_is_split_inside_a_group(name, ranks, tmp_path):
    oracle = write(models.tiny(hidden_size=128, intermediate_size=320), tmp_path, WRITERS[name], 2)
    outcomes = ranks(sharded.patched, tmp_path, {}, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, DENSE * 2)
    assert_close_in_fp32(outcomes[0].logits, run(oracle))
    if "act_order" not in name and name != "gptq_8":  # which widen o_proj
        assert outcomes[0].layer_bytes < 0.55 * sharded.layer_bytes(load(tmp_path))


@pytest.mark.parametrize(
    ("family", "name", "plan", "layers"),
    [
        ("deepseek_v3", "fp8", BY_EXPERTS, LATENT),
        pytest.param("deepseek_v32", "gptq_act_order", {}, LATENT, marks=thorough),
        pytest.param("qwen3_moe", "gptq_act_order", BY_EXPERTS, MIXED * 2, marks=thorough),
        pytest.param("qwen3_moe", "modelslim_w4a8", BY_EXPERTS, MIXED * 2, marks=thorough),
    ],
)
def test_models_with_experts(family, name, plan, layers, ranks, tmp_path):
    oracle = write(deepseek.tiny(family), tmp_path, WRITERS[name])
    outcomes = ranks(sharded.patched, tmp_path, plan, "cpu", IDS, MASK, 5)
    assert_fused(outcomes, layers)
    assert_close_in_fp32(outcomes[0].logits, run(oracle))


@pytest.mark.parametrize(
    ("family", "name", "plan", "block"),
    [
        ("qwen3_next", "fp8", BY_EXPERTS, "moe_block"),
        pytest.param("qwen3_5_text", "gptq_act_order", {}, "mlp_block", marks=thorough),
        pytest.param("qwen3_5_moe_text", "awq", BY_EXPERTS, "moe_block", marks=thorough),
    ],
)
def test_gated_delta_net(family, name, plan, block, ranks, tmp_path):
    oracle = write(gated_delta.tiny(family), tmp_path, WRITERS[name], skip="in_proj_(a|b|ba)$")
    outcomes = ranks(sharded.patched, tmp_path, plan, "cpu", IDS, MASK, 5)
    recurrent = ["delta_inputs", "delta_output", block]
    assert_fused(outcomes, [*recurrent, "attention_block", block, *recurrent])
    assert_close_in_fp32(outcomes[0].logits, run(oracle))


def test_a_rank_reads_only_its_part(ranks, tmp_path):
    write(deepseek.tiny("qwen3_moe"), tmp_path, WRITERS["awq"])
    stored = load_file(tmp_path / "model.safetensors")
    for read in ranks(sharded.bytes_read, tmp_path, BY_EXPERTS):
        for part in ("qweight", "qzeros", "scales"):
            assert 2 * read[part] == sum(x.nbytes for n, x in stored.items() if n.endswith(part))


@thorough
def test_a_share_that_no_format_holds_is_widened(ranks, tmp_path):
    oracle = write(models.tiny(intermediate_size=176), tmp_path, WRITERS["awq"])
    assert_close_in_fp32(ranks(sharded.unpatched, tmp_path, IDS, MASK, 5)[0], run(oracle))


@thorough
def test_through_the_backend(ranks, tmp_path):
    plain = models.tiny(num_hidden_layers=1, intermediate_size=320)
    oracle = write(plain, tmp_path, WRITERS["gptq_act_order"])
    logits, launches, _ = ranks(sharded.compiled, tmp_path, {}, "static", None, IDS, MASK, 5)[0]
    assert launches == [(op, "cpu") for op in (*DENSE, "lm_head")]
    assert_close_in_fp32(logits, run(oracle))


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=thorough)])
def test_v4_as_it_is_published(is_compiled, ranks, tmp_path):
    oracle = write(deepseek.v4(deepseek.SPARSE), tmp_path, WRITERS["deepseek_v4"])
    if is_compiled:
        outcomes = ranks(sharded.compiled, tmp_path, BY_EXPERTS, "static", None, IDS, MASK, 1)
    else:
        outcomes = ranks(sharded.patched, tmp_path, BY_EXPERTS, "cpu", IDS, MASK, 1)
    for logits, launches, *_ in outcomes:
        # The backend's step is verified, which also runs the projections on their own.
        launches = [each for each in launches if each[0] != "int8_linear" or not is_compiled]
        assert launches[-5:] == [(op, "cpu") for op in (*HYPER, "hyper_head", "lm_head")]
        assert_close_in_fp32(logits, models.forced_logits(oracle, IDS, MASK, 1))


def test_each_rank_saves_and_loads_its_own_cache(ranks, tmp_path):
    models.tiny().save_pretrained(tmp_path)
    for expected, actual, error in ranks(sharded.after_loading_a_cache, tmp_path, IDS[:1]):
        assert torch.equal(actual, expected) and "for rank 1" in error
