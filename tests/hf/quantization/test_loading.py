"""Quantised checkpoints as models, against the float models that their codes stand for."""

import logging.handlers
import os

import pytest
import torch

from tests.helpers import checkpoints, deepseek, models
from tests.helpers.checkpoints import WRITERS, edit_json, edit_tensors, write
from tests.helpers.int8 import int8_names
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts, rms, step
from tests.hf.families.test_deepseek import launches
from torch_pypto import from_pretrained
from torch_pypto._hf.quantization.readers import files

IDS, MASK = prompts(12, 7)
WIDTHS = {"hidden_size": 160, "intermediate_size": 192}
UP = "model.layers.1.mlp.up_proj"
thorough = pytest.mark.thorough


def run(model):
    return forced_logits(model, IDS, MASK, 1)


def fused(folder, **arguments):
    model = from_pretrained(folder, executor="cpu", strict=True, **arguments)
    return model, forced_logits(model, IDS, MASK, 1, "paged")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("awq", "gptq_act_order") else thorough)
        for name in sorted(WRITERS.keys() - {"deepseek_v4"})
    ],
)
def test_qwen3(name, tmp_path, ran):
    oracle = write(models.tiny(**WIDTHS, tie_word_embeddings=True), tmp_path, WRITERS[name], 2)
    model, actual = fused(tmp_path)
    assert ran.launches == step(op="prefill_layer") + step()
    assert len(int8_names(model)) == 14
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_close_in_fp32(actual, run(oracle))


@pytest.mark.parametrize(
    ("family", "name", "skip"),
    [
        ("deepseek_v32", "fp8_ue8m0", "^$"),
        ("deepseek_v4", "deepseek_v4", "^$"),
        ("qwen3_moe", "gptq_act_order", r"layers\.0\.mlp"),
        pytest.param("deepseek_v3", "fp8", "^$", marks=thorough),
        pytest.param("deepseek_v3", "gptq_act_order", "^$", marks=thorough),
        pytest.param("deepseek_v3", "compressed_w4a16", "attn|shared", marks=thorough),
        pytest.param("deepseek_v3", "modelslim_w4a8_groups", "^$", marks=thorough),
        pytest.param("deepseek_v4", "gptq_act_order", "^$", marks=thorough),
        pytest.param("qwen3_moe", "fp8", "^$", marks=thorough),
        pytest.param("qwen3_moe", "awq", "^$", marks=thorough),
    ],
)
def test_models_with_experts(family, name, skip, tmp_path, ran):
    oracle = write(deepseek.tiny(family), tmp_path, WRITERS[name], 2, skip)
    model, actual = fused(tmp_path)
    assert ran.launches == launches(family, 2)
    assert "model.layers.1.mlp.experts" in int8_names(model)
    assert_close_in_fp32(actual, run(oracle))


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8", torch.bfloat16), ("awq", torch.bfloat16), ("gptq", torch.float16)]
)
def test_in_16_bits_codes_stay_codes(name, dtype, tmp_path, ran):
    plain = models.tiny(dtype=dtype, hidden_size=256, intermediate_size=256)
    oracle = write(plain, tmp_path, WRITERS[name])
    model, actual = fused(tmp_path)
    assert (model.dtype, ran.launches[-3:]) == (dtype, step())
    stored = torch.float32 if name == "fp8" else torch.float16
    assert model.get_submodule(UP).weight_scale.dtype == stored
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert size <= 1.05 * (tmp_path / "model.safetensors").stat().st_size
    exact = run(oracle)
    assert rms(actual - exact) <= 1.5 * rms(run(oracle.to(dtype)) - exact)


def test_a_width_that_no_format_holds_is_widened(tmp_path):
    oracle = write(models.tiny(intermediate_size=136), tmp_path, WRITERS["gptq_act_order"])
    model, actual = fused(tmp_path)
    assert UP in int8_names(model) and not any("down" in name for name in int8_names(model))
    assert_close_in_fp32(actual, run(oracle))


def test_an_mlp_with_biases_keeps_its_order(tmp_path):
    plain = models.tiny("llama", mlp_bias=True, attention_bias=True)
    oracle = write(plain, tmp_path, WRITERS["gptq_act_order"])
    model, actual = fused(tmp_path)
    assert model.model.layers[0].mlp.down_proj.weight_order is not None
    assert_close_in_fp32(actual, run(oracle))


@pytest.mark.parametrize("draft", ["model.layers.2.eh_proj", "mtp.0.e_proj"])
def test_a_draft_layer_is_skipped_without_noise(draft, tmp_path, monkeypatch, recwarn):
    log = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("transformers"), "handlers", [log])
    write(models.tiny(), tmp_path, WRITERS["fp8"])
    edit_json(tmp_path / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    codes = {f"{draft}.weight": torch.ones(8, 8).to(torch.float8_e4m3fn)}
    edit_tensors(tmp_path / "model.safetensors", lambda state: state.update(codes))
    assert len(int8_names(from_pretrained(tmp_path))) == 14
    assert not log.buffer and not recwarn


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_fp8s_codes_for_nan_are_named(code, tmp_path):
    write(models.tiny(), tmp_path, WRITERS["fp8"])
    path = tmp_path / "model.safetensors"
    edit_tensors(path, lambda state: state[f"{UP}.weight"].view(torch.uint8)[170, 95].fill_(code))
    with pytest.raises(ValueError, match=f"^{UP} holds FP8's code for NaN$"):
        from_pretrained(tmp_path)


def _edit(change):
    return lambda folder: edit_tensors(folder / "model.safetensors", change)


def _configure(change):
    return lambda folder: edit_json(folder / "config.json", change)


EXPERT = "model.layers.1.mlp.experts.1.up_proj"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 9999), "damaged or cut short"),
        (_edit(lambda s: s[f"{EXPERT}.scales"][0, 0].fill_(torch.inf)), "is not all finite"),
        (_edit(lambda s: s.pop(f"{EXPERT}.qweight")), f"{EXPERT} is missing or not uint4"),
        (_edit(lambda s: s[f"{EXPERT}.bias"].fill_(1)), f"has {EXPERT}.bias, which is no part"),
        (_edit(lambda s: s[f"{EXPERT}.g_idx"].neg_().add_(1)), "differ in their act-order"),
        (_configure(lambda c: c.update(moe_intermediate_size=32)), r"makes it \[32, 128\]"),
        (_configure(lambda c: c.update(hidden_act="gelu")), "quantised experts use SiLU"),
        (_configure(lambda c: c.update(num_hidden_layers=1)), "has model.layers.1.* no part"),
        (_configure(lambda c: c.pop("quantization_config")), "no quantization_config describes"),
    ],
)
def test_what_is_wrong_is_named_before_any_codes_are_read(damage, message, tmp_path, monkeypatch):
    write(deepseek.tiny("qwen3_moe", num_experts=2), tmp_path, checkpoints.gptq(act_order=True))
    damage(tmp_path)
    read, names = files.Stored.read, []
    monkeypatch.setattr(files.Stored, "read", lambda x, *at: names.append(x.name) or read(x, *at))
    with pytest.raises(ValueError, match=message) as raised:
        from_pretrained(tmp_path)
    assert "\n" not in str(raised.value)
    assert not any(name.endswith("qweight") for name in names)
