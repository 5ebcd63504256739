"""A real checkpoint, whose activations have outliers that random weights lack."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers.models import SMOLLM2, assert_close_in_fp32, forced_logits, rms
from torch_pypto import patch

pytestmark = pytest.mark.slow
TEXT = "The harbour was quiet that morning, and the fishing boats lay still on the grey water."


@cache
def inputs():
    encoded = AutoTokenizer.from_pretrained(SMOLLM2)(TEXT, return_tensors="pt")
    return encoded["input_ids"], encoded["attention_mask"]


def load(dtype):
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)


@cache
def eager(dtype, steps):
    return forced_logits(load(dtype), *inputs(), steps)


def assert_right(actual, dtype):
    exact = eager(torch.float32, len(actual) - 1)
    if dtype == torch.float32:
        assert_close_in_fp32(actual, exact)
    else:
        assert rms(actual - exact) <= 1.5 * rms(eager(dtype, len(actual) - 1) - exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_patch(dtype, ran):
    assert_right(forced_logits(patch(load(dtype), strict=True), *inputs(), 8, "paged"), dtype)
    assert ran.launches.count(("decode_layer", "cpu")) == 30 * 8


@pytest.mark.parametrize(
    ("executor", "dtype", "steps"),
    [
        pytest.param("cpu", torch.float32, 8, marks=pytest.mark.thorough),
        ("cpu", torch.bfloat16, 8),
        pytest.param("sim", torch.bfloat16, 1, marks=pytest.mark.thorough),
    ],
)
def test_backend(executor, dtype, steps, ran):
    model = load(dtype)
    compiled = torch.compile(model, backend="pypto", options={"executor": executor, "strict": True})
    assert_right(forced_logits(model, *inputs(), steps, "static", compiled), dtype)
    assert ran.launches == ([("decode_layer", executor)] * 30 + [("lm_head", executor)]) * steps
