"""Qwen3.5 and Qwen3-Next through `patch`, on the PyPTO kernels."""

import copy

import pytest
import torch

from tests.helpers import deepseek, models
from tests.helpers.gated_delta import FULL, LINEAR, tiny
from tests.helpers.models import forced_logits, prompts
from torch_pypto import PagedCache, patch
from torch_pypto._executors.ascend.pypto import package

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO"),
]

TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
MIXED = ["delta_front", "output_moe", "attention_front", "output_moe"]


@pytest.mark.parametrize(
    ("family", "cache"),
    [
        ("qwen3_5_text", "paged"),
        pytest.param("qwen3_5_moe_text", "paged", marks=pytest.mark.thorough),
        pytest.param("qwen3_next", "dynamic", marks=pytest.mark.thorough),
    ],
)
def test_logits_of_a_ragged_batch(family, cache, ran):
    plain, (ids, mask) = tiny(family, torch.bfloat16, **TWO_LAYERS), prompts(15, 7, 11)
    actual = forced_logits(patch(copy.deepcopy(plain), "sim", strict=True), ids, mask, 2, cache)
    is_dense = family == "qwen3_5_text"
    ops = ["delta_layer", "decode_layer"] if is_dense else MIXED
    assert ran.launches[-len(ops) - 1 :] == [(op, "sim") for op in (*ops, "lm_head")]
    assert {executor for _, executor in ran.launches} == {"sim"}
    judge = models if is_dense else deepseek
    judge.assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 2))


@pytest.mark.thorough
@torch.no_grad()
def test_a_long_prompts_last_tokens_are_taken_back(ran):
    plain, (ids, _) = tiny(dtype=torch.bfloat16, **TWO_LAYERS), prompts(72)
    model, cache = patch(copy.deepcopy(plain), "sim", strict=True), PagedCache()
    cache.activate_past_recording(recurrent_states_to_keep=4)
    model(torch.cat([ids[:, :67], ids[:, :3]], 1), cache=cache)
    cache.crop(-3)
    actual = model(ids[:, 67:], cache=cache).logits.float()
    assert ran.launches.count(("delta_layer", "sim")) == 2
    models.assert_right(actual, plain, lambda each: each(ids).logits[:, 67:].float())
