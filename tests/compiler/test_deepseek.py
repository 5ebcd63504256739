"""Unmodified DeepSeek and Qwen3-MoE models through the backend."""

import pytest
import torch

from tests.deepseek import assert_right, tiny
from tests.models import forced_logits, prompts

EXECUTOR = "reference"


def compiled(model, dynamic=None, **options):
    options = {"executor": EXECUTOR, "strict": True} | options
    return torch.compile(model, backend="pypto", dynamic=dynamic, options=options)


def assert_decodes_right(model, lengths, steps, cache, decode, prefill=None):
    ids, mask = prompts(*lengths)
    actual = forced_logits(model, ids, mask, steps, cache, decode, prefill)
    assert_right(actual, model, lambda plain: forced_logits(plain, ids, mask, steps))


def launches(*ops):
    return [(op, EXECUTOR) for op in (*ops, "lm_head")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "dtype", "cache", "dynamic"),
    [
        ("grouped_mm", torch.float32, "dynamic", True),
        ("grouped_mm", torch.bfloat16, "static", None),
        ("batched_mm", torch.float32, "static", True),
    ],
)
def test_qwen3_moe(experts, dtype, cache, dynamic, ran):
    model = tiny("qwen3_moe", dtype, num_hidden_layers=1)
    model.set_experts_implementation(experts)
    fused = compiled(model, dynamic)
    assert_decodes_right(model, [12, 7, 9], 3, cache, fused, fused)
    assert ran.launches == launches("qkv_rope_cache", "paged_attention", "output_moe") * 4
