"""`quantize`, and int8 models through `patch` and the backend."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

from tests.helpers.int8 import assert_right_in_int8, int8_names, is_same_state, tiny_int8
from tests.helpers.models import forced_logits, prompts, step, tiny
from torch_pypto import FusionError, FusionWarning, from_pretrained, patch, quantize, unpatch

MODELS = {
    "qwen3": {"dtype": torch.bfloat16},
    "qwen2_fp16": {"family": "qwen2", "dtype": torch.float16, "tie_word_embeddings": True},
    "mixed": {"skip": ["down_proj", "k_proj", "layers.1.mlp.gate_proj"], "lm_head": False},
    "norm_biases": {"family": "llama", "norm_biases": True},
}
IDS, MASK = prompts(12, 7, 9)


def logits(model, *args):
    return forced_logits(model, IDS, MASK, 3, *args)


def test_codes_are_the_nearest_and_an_empty_row_stays_empty():
    model = tiny(dtype=torch.float16)
    linear = model.model.layers[0].mlp.up_proj
    linear.weight[3], linear.weight[4] = 0, linear.weight[4] * 1e-4
    before = linear.weight.float()
    assert quantize(model) is model
    codes, scale = linear.weight, linear.weight_scale
    assert (codes.dtype, scale.dtype, scale.shape) == (torch.int8, torch.float32, (176, 1))
    assert (codes[5:].abs().amax(1) == 127).all() and not codes[3].any()
    assert ((codes * scale - before).abs()[5:] <= 0.5001 * scale[5:]).all()
    assert (codes[4] * scale[4] - before[4]).abs().max() < 0.1 * before[4].abs().max()
    assert torch.equal(scale, scale.half().float())


@pytest.mark.parametrize(
    ("skip", "count"), [((), 14), ("down_proj", 12), (["layers.0"], 7), (["layers.?.mlp"], 8)]
)
def test_skip(skip, count):
    assert len(int8_names(quantize(tiny(), skip=skip))) == count


@pytest.mark.compat
def test_an_int8_head_is_untied_for_good():
    model = tiny(tie_word_embeddings=True)
    embedding = model.model.embed_tokens.weight.clone()
    quantize(model, lm_head=True).tie_weights()
    assert model.lm_head.weight.dtype == torch.int8
    assert torch.equal(model.model.embed_tokens.weight, embedding)


@pytest.mark.compat
@pytest.mark.parametrize("cache", ["paged", "static"])
@pytest.mark.parametrize("kind", MODELS.values(), ids=MODELS)
def test_patch(kind, cache, ran):
    model = tiny_int8(**kind)
    actual = logits(patch(copy.deepcopy(model), strict=True), cache)
    assert ran.launches == step(op="prefill_layer") + step() * 3
    assert_right_in_int8(actual, model, logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("qwen3", marks=pytest.mark.thorough),
        "mixed",
        pytest.param("norm_biases", marks=pytest.mark.thorough),
    ],
)
def test_the_backend(kind, ran):
    model = tiny_int8(**MODELS[kind])
    fused = torch.compile(model, backend="pypto", dynamic=True, options={"strict": True})
    actual = logits(model, "dynamic", fused, fused)
    assert ran.launches == step(op="prefill_layer") + step() * 3
    assert_right_in_int8(actual, model, logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    "through", ["from_pretrained", pytest.param("backend", marks=pytest.mark.thorough)]
)
def test_the_pypto_kernels_from_end_to_end(through, tmp_path, ran):
    model = tiny_int8(dtype=torch.bfloat16, hidden_size=128, intermediate_size=192)
    options = {"executor": "sim", "strict": True}
    if through == "backend":
        fused = torch.compile(model, backend="pypto", options=options)
        actual = logits(model, "static", fused, fused)
    else:
        model.save_pretrained(tmp_path)
        actual = logits(from_pretrained(tmp_path, **options), "paged")
    assert ran.launches == step("sim", "prefill_layer") + step("sim") * 3
    assert_right_in_int8(actual, model, logits)


@pytest.mark.slow
def test_a_patched_model_compiles(ran):
    model = tiny_int8(norm_biases=True)
    fused = patch(copy.deepcopy(model))
    actual = logits(fused, "paged", torch.compile(fused, backend="eager", fullgraph=True))
    assert ran.launches == step(op="prefill_layer") + step() * 3
    assert_right_in_int8(actual, model, logits)


@pytest.mark.slow
def test_verify_and_one_sequence(ran):
    model, (ids, mask) = tiny_int8(dtype=torch.bfloat16), prompts(9)
    fused = torch.compile(model, backend="pypto", options={"strict": True, "verify": True})
    forced_logits(model, ids, mask, 2, "static", fused, fused)
    assert ran.launches[-3:] == step()


@pytest.mark.slow
def test_what_does_not_fuse_still_runs_in_int8(ran):
    model = tiny_int8(hidden_act="gelu")
    with pytest.warns(FusionWarning, match="not SwiGLU: it has gelu"):
        actual = torch.compile(model, backend="pypto")(IDS).logits
    assert ran.launches.count(("int8_linear", "cpu")) == 8
    assert_right_in_int8(actual, model, lambda plain: plain(IDS).logits)


def test_hooks_and_the_patch_outlive_quantising(ran):
    model, seen = patch(tiny()), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: seen.append(True))
    quantize(model, lm_head=True)
    with pytest.warns(FusionWarning, match="up_proj has a hook"):
        model(IDS)
    assert seen
    assert ran.launches == [("int8_linear", "cpu")] * 7 + step(op="prefill_layer")[1:]
    with pytest.raises(FusionError):
        patch(model, strict=True)(IDS)


def test_a_cast_leaves_the_scales_alone():
    model = tiny_int8()
    scale = model.lm_head.weight_scale.clone()
    assert model.bfloat16()(IDS).logits.dtype == torch.bfloat16
    assert torch.equal(model.lm_head.weight_scale, scale)


def test_runs_with_gradients_enabled_and_under_autocast():
    model = tiny_int8("qwen2")
    with torch.enable_grad():
        assert not model(IDS).logits.requires_grad
    with torch.autocast("cpu"):
        assert model(IDS).logits.isfinite().all()


def test_copies_and_frees_as_any_model_does():
    model = patch(tiny_int8())
    clone = unpatch(pickle.loads(pickle.dumps(model)))
    assert is_same_state(clone, model) and type(clone) is type(model)
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_refusal_changes_nothing():
    model = tiny()
    with pytest.raises(ValueError, match="'down' names no projection"):
        quantize(model, skip=["down"])
    model.model.layers[1].mlp.down_proj.weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers.1.mlp.down_proj holds a NaN"):
        quantize(model)
    assert not int8_names(model) and model.lm_head.weight.requires_grad
    with pytest.raises(ValueError, match="on meta"):
        quantize(tiny().to("meta"))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
    with pytest.raises(ValueError, match="and not GPT2Model"):
        quantize(gpt2)
