"""`torch-pypto fit --tp 2`, against what two ranks hold."""

import pytest

from tests.helpers import sizes, twins
from tests.helpers.models import assert_close_in_fp32
from tests.hf.parallel import sharded
from tests.hf.parallel.test_patch import IDS, MASK, run
from torch_pypto._tools.ranks import distributed_config

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("family", "layout", "config"),
    [
        ("qwen3", "gptq_act_order", {"tie_word_embeddings": True, "intermediate_size": 320}),
        ("deepseek_v32", "fp8", {}),
        ("qwen3_5_moe", None, {}),
        ("qwen3_next", "fp8", {"num_key_value_heads": 1}),
        pytest.param("qwen3_moe", "awq", {}, marks=thorough),
        pytest.param("qwen3_moe", None, {"num_key_value_heads": 1}, marks=thorough),
        pytest.param("deepseek_v3", None, {}, marks=thorough),
        pytest.param("deepseek_v4", "deepseek_v4", {}, marks=thorough),
        pytest.param("qwen3_next", "compressed_w4a16", {}, marks=thorough),
        pytest.param("kimi_k25", "compressed_w4a16", {}, marks=thorough),
    ],
)
def test_its_bytes_are_a_ranks(family, layout, config, ranks, tmp_path):
    sizes.write(family, tmp_path, layout, **config)
    fullest = max(ranks(sharded.measured, tmp_path, 2, 9), key=lambda x: x["weight_bytes"])
    assert sizes.said(tmp_path, 2, 9, "--tp", 2) == fullest


@pytest.mark.parametrize("family", ["qwen3_next", pytest.param("qwen3_moe", marks=thorough)])
def test_only_experts_are_split_over_more_ranks_than_kv_heads(family, ranks, tmp_path):
    (plain := twins.tiny(family, num_key_value_heads=1)).save_pretrained(tmp_path)
    split = distributed_config(plain.config, 2)
    plan = {"tp_plan": split.tp_plan, "ep_size": split.ep_size}
    for outcome in ranks(sharded.patched, tmp_path, plan, "cpu", IDS, MASK, 5):
        assert ("moe_block", "cpu") in outcome.launches
        assert outcome.layer_bytes < 0.8 * sharded.layer_bytes(plain)
        assert_close_in_fp32(outcome.logits, run(plain))
