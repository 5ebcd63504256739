"""Models whose weights are codes, through `patch` and the backend."""

import pytest
import torch

import torch_pypto
from tests.helpers import deepseek, models
from tests.helpers.coded import coded
from tests.helpers.deepseek import HEAVY, SLIDING, SPARSE, v4
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts, rms
from torch_pypto._hf.quantization.modules import QuantizedLinear
from torch_pypto._ops.weights import FP4, FP8, INT4, INT8, UINT4

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

IDS, MASK = prompts(14, 9)
EVERY = ("proj", "proj_with_mqa", "experts", "wk", "wq_b", "lm_head")
HYPER = ["hyper_attention", "hyper_moe", "hyper_head"]
REFUSED = torch_pypto.FusionError, torch._dynamo.exc.BackendCompilerFailed
ONE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


def run(model):
    return forced_logits(model, IDS, MASK, 1)


def patched(model):
    return forced_logits(torch_pypto.patch(model, strict=True), IDS, MASK, 1, "paged")


def compiled(model):
    fused = torch.compile(model, backend="pypto", options={"strict": True})
    return forced_logits(model, IDS, MASK, 1, "static", fused)


both_ways = pytest.mark.parametrize("through", [patched, pytest.param(compiled, marks=thorough)])


def assert_last_step(ran, ops):
    assert ran.launches[-len(ops) - 1 :] == [(op, "cpu") for op in (*ops, "lm_head")]


@pytest.mark.parametrize("through", [patched, compiled])
@pytest.mark.parametrize(
    ("family", "form", "ordered", "ops"),
    [
        ("qwen3", UINT4, EVERY, ["decode_layer"]),
        ("qwen3_moe", INT4, EVERY, ["attention_front", "output_moe"]),
        ("deepseek_v32", FP8, EVERY, ["mla_front", "output_moe"]),
    ],
)
def test_codes_give_the_logits_of_what_they_stand_for(family, form, ordered, ops, through, ran):
    if family == "qwen3":
        plain = models.tiny(num_hidden_layers=1, intermediate_size=192)
    else:
        plain = deepseek.tiny(family, **ONE_LAYER)
    assert_close_in_fp32(through(coded(plain, form, ordered)), run(plain))
    assert_last_step(ran, ops)


@pytest.mark.parametrize(
    ("form", "through"),
    [
        (FP8, patched),
        (UINT4, patched),
        (FP4, compiled),
        pytest.param(UINT4, compiled, marks=thorough),
    ],
)
def test_v4(form, through, ran):
    plain = v4(SPARSE)
    model = coded(plain, form, ("experts", "down_proj", "lm_head") if form is UINT4 else ())
    assert_close_in_fp32(through(model), run(plain))
    assert_last_step(ran, HYPER)


@both_ways
def test_v4_in_int8(through, ran):
    plain = v4(SPARSE, num_experts_per_tok=8, index_topk=4)  # so that no choice can tip
    model = coded(plain, INT8)
    exact, unfused = run(plain), run(model)
    assert rms(through(model) - exact) <= 1.5 * rms(unfused - exact) <= 0.1 * rms(exact)
    assert_last_step(ran, HYPER)


@both_ways
def test_v4s_attention_declines_an_order(through):
    with pytest.raises(REFUSED, match=r"takes no o_up_weight_order|columns are reordered"):
        through(coded(v4(SLIDING), INT4, "o_b_proj"))


@both_ways
def test_v4s_compressor_declines_codes(through):
    model = v4(HEAVY)
    QuantizedLinear.convert(model.model.layers[0].self_attn.compressor.kv_proj, INT4.encode)
    with pytest.raises(REFUSED, match=r"takes no pool_kv_weight|pooled come from a quantised"):
        through(model)
