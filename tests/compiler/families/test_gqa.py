"""Unmodified transformers models through the backend."""

import copy
import warnings

import pytest
import torch

from tests.helpers.models import (
    CACHE,
    VARIANTS,
    assert_close_in_fp32,
    assert_right,
    forced_logits,
    new_cache,
    prompts,
    rms,
    step,
    tiny,
)
from torch_pypto import FusionWarning


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend="pypto", dynamic=dynamic, options=options)


def assert_decodes_right(model, lengths, steps, cache, decode, prefill=None):
    ids, mask = prompts(*lengths)
    actual = forced_logits(model, ids, mask, steps, cache, decode, prefill)
    assert_right(actual, model, lambda plain: forced_logits(plain, ids, mask, steps))


@pytest.mark.compat
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize(
    ("attention", "lengths"), [("sdpa", [9]), ("sdpa", [9, 5, 7]), ("eager", [9, 5])]
)
def test_qwen3(cache, attention, lengths, ran):
    model = tiny(attention=attention)
    fused = compiled(model)
    assert_decodes_right(model, lengths, 3, cache, fused, fused)
    assert ran.launches == step(op="prefill_layer") + step() * 3


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_variants(variant, ran):
    model = tiny(**variant)
    assert_decodes_right(model, [12, 8], 4, "dynamic", compiled(model, dynamic=True, verify=True))
    assert ran.launches == step() * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "cache"),
    [
        (torch.bfloat16, "static"),
        pytest.param(torch.float16, "dynamic", marks=pytest.mark.thorough),
    ],
)
def test_on_sim(dtype, cache, ran):
    model = tiny(dtype=dtype)
    fused = compiled(model, executor="sim")
    assert_decodes_right(model, [9, 5, 7], 2, cache, fused, fused)
    assert ran.launches == step("sim", "prefill_layer") + step("sim") * 2


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", pytest.param("dynamic", marks=pytest.mark.thorough)])
def test_generate_with_one_size_after_another(cache, ran):
    plain = tiny()
    model = copy.deepcopy(plain)
    model.compile(backend="pypto")
    for lengths, count in [([6], 4), ([6], 40), ([9, 4, 7], 5), ([3, 8], 9)]:
        ids, mask = prompts(*lengths)
        options = {"attention_mask": mask, "max_new_tokens": count, "cache_implementation": cache}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        ran.launches.clear()
        actual, expected = (torch.stack(m.generate(ids, **options).logits) for m in (model, plain))
        assert_close_in_fp32(actual, expected)
        assert ran.launches == step(op="prefill_layer") + step() * (count - 1)


def test_the_error_does_not_grow_over_64_steps(ran):
    model, (ids, mask) = tiny(dtype=torch.bfloat16), prompts(70, 68)
    actual = forced_logits(model, ids, mask, 64, "static", compiled(model))
    error = actual - forced_logits(copy.deepcopy(model).float(), ids, mask, 64)
    assert rms(error[-16:]) <= 1.25 * rms(error[1:17])
    assert ran.launches == step() * 64


def test_a_static_cache_is_written_in_place(ran):
    model, (ids, mask) = tiny(), prompts(6, 4)
    cache, fused = new_cache(model, "static", 4096), compiled(model)
    model(ids, attention_mask=mask, **{CACHE: cache})
    fused(ids[:, -1:], **{CACHE: cache})
    keys = cache.layers[0].keys
    with torch.profiler.profile(profile_memory=True) as profile:
        fused(ids[:, -1:], **{CACHE: cache})
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < keys.nbytes / 16
    assert cache.layers[0].keys is keys
    assert keys[:, :, 7].all()
    assert not keys[:, :, 8:].any()
    assert ran.launches == step() * 2


def test_hidden_states_are_returned(ran):
    model, (ids, _) = tiny(), prompts(5)
    expected = model(ids, output_hidden_states=True).hidden_states
    with warnings.catch_warnings(action="ignore", category=FusionWarning):  # the final norm escapes
        actual = compiled(model)(ids, output_hidden_states=True).hidden_states
    assert_close_in_fp32(torch.stack(actual), torch.stack(expected))
    assert ran.launches.count(("prefill_layer", "cpu")) == 2


def test_attention_weights_are_returned(ran):
    model, (ids, _) = tiny(attention="eager"), prompts(5)
    with pytest.warns(FusionWarning) as warned:
        actual = compiled(model)(ids, output_attentions=True)
    assert any("also used outside" in str(each.message) for each in warned)
    expected = model(ids, output_attentions=True)
    assert_close_in_fp32(torch.stack(actual.attentions), torch.stack(expected.attentions))
    assert_close_in_fp32(actual.logits, expected.logits)
    assert ran.launches.count(("output_mlp", "cpu")) == 2


def test_a_hook_on_a_submodule_gets_its_value(ran):
    model, (ids, _), seen = tiny(), prompts(5), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *call: seen.append(call[2]))
    with pytest.warns(FusionWarning, match="also used outside"):
        actual = compiled(model)(ids).logits
    assert_close_in_fp32(actual, model(ids).logits)
    assert_close_in_fp32(*seen)
    assert ran.launches.count(("prefill_layer", "cpu")) == 1


def test_gelu_keeps_its_other_stages(ran):
    model = tiny(hidden_act="gelu")
    with pytest.warns(FusionWarning, match=r"not SwiGLU: it has gelu \(.*\.py:\d+\)"):
        assert_decodes_right(model, [8, 5], 2, "static", compiled(model))
    assert ran.launches[:2] == [("attention_front", "cpu")] * 2


def test_attention_that_no_projection_takes_keeps_its_stages(ran):
    model = tiny()
    for layer in model.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0].tanh())
    assert_decodes_right(model, [8, 5], 2, "static", compiled(model))
    stages = ["qkv_rope_cache", "paged_attention", "output_mlp"]
    assert ran.launches[:6] == [(stage, "cpu") for stage in stages] * 2


def test_gpt2_is_right_and_says_why_it_does_not_fuse():
    model = tiny("gpt2")
    with pytest.warns(FusionWarning, match="do not come from RoPE"):
        assert_decodes_right(model, [8, 5], 2, "dynamic", compiled(model, dynamic=True))


def test_gradients_are_eagers(ran):
    model, (ids, _) = tiny(), prompts(5)
    with torch.enable_grad():
        with pytest.warns(FusionWarning, match="needs gradients"):
            loss = compiled(model)(ids, labels=ids).loss
        weight = model.model.layers[0].self_attn.q_proj.weight
        actual, expected = (
            torch.autograd.grad(x, weight)[0] for x in (loss, model(ids, labels=ids).loss)
        )
    assert_close_in_fp32(actual, expected)
    assert ran.launches == []
