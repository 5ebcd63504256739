"""DeepSeek V4 through `patch`, on the PyPTO kernels."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers.coded import coded
from tests.helpers.deepseek import HEAVY, SLIDING, SPARSE, assert_right, tiny, v4
from tests.helpers.models import forced_logits, prompts
from torch_pypto import patch
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.weights import FP4, FP8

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


def test_fp8_with_fp4_experts(ran):
    """One sequence, so that its decode step is one token."""
    plain, (ids, mask) = v4(SPARSE, dtype=torch.bfloat16, num_experts_per_tok=8), prompts(9)
    model = coded(plain, FP8, experts=FP4)
    actual = forced_logits(patch(model, "sim", strict=True), ids, mask, 1, "paged")
    step = ["hyper_attention", "hyper_moe", "hyper_head", "lm_head"]
    assert ran.launches == [(op, "sim") for op in step] * 2
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 1))


@pytest.mark.parametrize("executor", ["cpu", "sim"])
def test_fp16_as_transformers_loads_it(executor, ran, tmp_path):
    """It keeps the compressors in fp32, and then cannot run them itself."""
    plain, (ids, mask) = v4(SPARSE, dtype=torch.float16), prompts(17, 9)
    plain.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert model.model.layers[0].self_attn.compressor.kv_proj.weight.dtype == torch.float32
    actual = forced_logits(patch(model, executor, strict=True), ids, mask, 1, "paged")
    assert ran.launches.count(("hyper_attention", executor)) == 2
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 1))
