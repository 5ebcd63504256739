"""`torch-pypto fit --tp 2`, against what two ranks hold."""

import pytest

from tests.helpers import sizes
from tests.hf.parallel import sharded

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough


@pytest.mark.parametrize(
    ("family", "layout", "config"),
    [
        ("qwen3", "gptq_act_order", {"tie_word_embeddings": True, "intermediate_size": 320}),
        ("deepseek_v32", "fp8", {}),
        ("qwen3_5_moe", None, {}),
        pytest.param("qwen3_moe", "awq", {}, marks=thorough),
        pytest.param("deepseek_v3", None, {}, marks=thorough),
        pytest.param("deepseek_v4", "deepseek_v4", {}, marks=thorough),
        pytest.param("qwen3_next", "compressed_w4a16", {}, marks=thorough),
        pytest.param("kimi_k25", "compressed_w4a16", {}, marks=thorough),
    ],
)
def test_its_bytes_are_a_ranks(family, layout, config, ranks, tmp_path):
    sizes.write(family, tmp_path, layout, **config)
    assert ranks(sharded.measured, tmp_path, 2, 9) == [sizes.said(tmp_path, 2, 9, "--tp", 2)] * 2
