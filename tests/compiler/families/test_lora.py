"""Models with PEFT's adapters through the backend."""

import copy
from contextlib import nullcontext

import pytest
import torch

from tests.helpers import deepseek, gated_delta, models
from tests.helpers.adapters import linear_layers, with_lora
from tests.helpers.coded import coded
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts
from tests.helpers.twins import fused_layers, generated_logits
from torch_pypto import FusionWarning, patch
from torch_pypto._ops.weights import INT4

pytestmark = pytest.mark.slow
thorough = pytest.mark.thorough

IDS, MASK = prompts(9, 5)
STEP = models.step()[1:]
PREFILL = models.step(op="prefill_layer")[1:]


def tiny(**options):
    return models.tiny(num_hidden_layers=1, intermediate_size=192, **options)


def hybrid(family, dtype):
    kinds = [gated_delta.LINEAR, gated_delta.FULL]
    return gated_delta.tiny(family, dtype, num_hidden_layers=2, layer_types=kinds)


def compiled(model, **options):
    return torch.compile(model, backend="pypto", options={"strict": True} | options)


def logits(model, decode=None):
    return forced_logits(model, IDS, MASK, 1, "static", decode)


def test_fp32_adapters_on_every_projection_of_a_bf16_model(ran):
    base = tiny(dtype=torch.bfloat16, attention_bias=True)
    model = with_lora(base, target_modules=[*linear_layers(base), "lm_head"])
    models.assert_right(logits(model, compiled(model, verify=True)), model, logits)
    assert ran.launches == STEP


def test_generate_on_codes(ran):
    plain = tiny()
    model = with_lora(coded(plain, INT4))
    model.get_base_model().compile(backend="pypto", options={"strict": True})
    actual = generated_logits(model, IDS, MASK, max_new_tokens=2)
    assert_close_in_fp32(actual, generated_logits(with_lora(plain), IDS, MASK, max_new_tokens=2))
    assert ran.launches == PREFILL + STEP


@thorough
@pytest.mark.parametrize(
    "make",
    [
        lambda: deepseek.tiny("deepseek_v32", num_hidden_layers=1, first_k_dense_replace=0),
        lambda: deepseek.v4(deepseek.SPARSE),
        lambda: hybrid("qwen3_next", torch.float32),
        lambda: hybrid("qwen3_5_text", torch.bfloat16),
        lambda: deepseek.tiny("deepseek_v3", torch.bfloat16, num_hidden_layers=1),
    ],
    ids=["v32", "v4", "qwen3_next", "qwen3_5_in_bf16", "v3_in_bf16"],
)
def test_every_linear_layer_of_other_families(make, ran):
    base = make()
    model = with_lora(base, target_modules=linear_layers(base))
    models.assert_right(logits(model, compiled(model)), model, logits)
    assert fused_layers(ran) == base.config.num_hidden_layers


def test_a_change_of_adapter_takes_effect_at_the_next_call(ran):
    options = {"target_modules": ["q_proj", "down_proj"]}
    plain = with_lora(with_lora(tiny(), **options), "other", 2, lora_alpha=3, **options)
    model = copy.deepcopy(plain)
    fused, changes = (
        compiled(model),
        [
            lambda model: None,
            lambda model: model.set_adapter("other"),
            lambda model: model.disable_adapter(),
            lambda model: (
                model.get_base_model().model.layers[0].mlp.down_proj.set_scale("other", 3)
            ),
            lambda model: model.merge_adapter(),
            lambda model: model.unmerge_adapter(),
        ],
    )
    for change in changes:
        with change(model) or nullcontext(), change(plain) or nullcontext():
            assert_close_in_fp32(fused(IDS).logits, plain(IDS).logits)
    assert ran.launches == PREFILL * len(changes)


@thorough
def test_an_adapter_of_another_input_is_right_and_left_out(ran):
    model = with_lora(tiny(), target_modules=["up_proj"])
    model.get_base_model().model.layers[0].mlp.up_proj.lora_dropout["default"] = torch.nn.Tanh()
    with pytest.warns(FusionWarning, match="gate and up are not projections"):
        assert_close_in_fp32(compiled(model, strict=False)(IDS).logits, model(IDS).logits)
    assert fused_layers(ran) == 0


@thorough
def test_a_patched_model_traces_with_its_adapters(ran):
    plain = with_lora(tiny())
    model = patch(copy.deepcopy(plain), strict=True)
    traced = torch.compile(model.get_base_model(), backend="eager", fullgraph=True)
    for change in (nullcontext, lambda model: model.disable_adapter()):
        with change(model), change(plain):
            assert_close_in_fp32(traced(IDS).logits, plain(IDS).logits)
    assert ran.launches == PREFILL * 2
