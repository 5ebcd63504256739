"""DeepSeek V4 through `patch`, on the PyPTO kernels."""

import copy

import pytest
import torch

from tests.helpers.deepseek import HEAVY, SLIDING, SPARSE, assert_right, tiny
from tests.helpers.models import forced_logits, prompts
from torch_pypto import patch
from torch_pypto._executors.ascend.pypto import package

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO"),
]


def test_logits_of_a_ragged_batch_with_a_layer_of_each_type(ran):
    """The longer sequence closes a group of each size, and the shorter outgrows the window."""
    types = {
        "layer_types": [SLIDING, HEAVY, SPARSE],
        "mlp_layer_types": ["hash_moe", "hash_moe", "moe"],
    }
    plain, (ids, mask) = tiny("deepseek_v4", torch.bfloat16, **types), prompts(17, 9)
    actual = forced_logits(patch(copy.deepcopy(plain), "sim", strict=True), ids, mask, 2, "paged")
    step = ["hyper_attention", "hyper_moe"] * 3 + ["hyper_head", "lm_head"]
    assert ran.launches == [(op, "sim") for op in step] * 3
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 2))
