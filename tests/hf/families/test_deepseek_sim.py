"""Models with experts and latent attention through `patch`, on the PyPTO kernels."""

import copy

import pytest
import torch

from tests.helpers.deepseek import assert_right, tiny
from tests.helpers.models import forced_logits, prompts
from torch_pypto import patch
from torch_pypto._executors.ascend.pypto import package

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO"),
]

LAYERS = {
    "qwen3_moe": ["attention_front", "output_moe"],
    "deepseek_v32": ["mla_front", "output_moe"],
}


@pytest.mark.parametrize("family", LAYERS)
def test_logits_of_a_ragged_batch(family, ran):
    """One sequence is longer than `index_topk` throughout, and one shorter."""
    plain = tiny(family, torch.bfloat16, num_hidden_layers=1, first_k_dense_replace=0)
    ids, mask = prompts(15, 7, 11)
    actual = forced_logits(patch(copy.deepcopy(plain), "sim", strict=True), ids, mask, 2, "paged")
    assert ran.launches == [(op, "sim") for op in (*LAYERS[family], "lm_head")] * 3
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 2))
