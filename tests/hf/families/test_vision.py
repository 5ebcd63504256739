"""Models with a vision tower: miniatures of the published checkpoints, with images."""

import copy
import json

import pytest
import torch
from transformers import Qwen2Tokenizer

import torch_pypto
from tests.helpers import checkpoints, published
from tests.helpers.models import assert_close_in_fp32
from tests.helpers.twins import fused_layers
from torch_pypto import PagedCache, patch, quantize
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._hf.quantization.modules import QuantizedModule
from torch_pypto._tools.cli.main import main

each_tower = pytest.mark.parametrize("name", published.TOWERS)
RAGGED = [3, (4, 6), 2, (2, 4), 4], [2, (2, 2), 2], [9]
_LOGITS = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}


def layers(model):
    return model.config.text_config.num_hidden_layers


def logits(model, inputs, **options):
    return torch.stack(model.generate(**inputs, **_LOGITS | options).logits)


def quantized(model):
    return {name for name, each in model.named_modules() if isinstance(each, QuantizedModule)}


# Kimi K2.5 is published in W4A16, and Qwen's in FP8.
@pytest.mark.parametrize("is_quantized", [False, True])
@each_tower
def test_a_published_checkpoint_generates_from_images(name, is_quantized, tmp_path, ran):
    is_kimi = name == "kimi_k25"
    writer = checkpoints.WRITERS["compressed_w4a16" if is_kimi else "fp8"] if is_quantized else None
    only = r"\.experts\." if is_kimi else "language_model"
    oracle = published.write(name, tmp_path, writer, only)
    model = torch_pypto.from_pretrained(tmp_path, strict=True, dtype=torch.float32)
    inputs = published.prompts(model, *RAGGED)
    out = model.generate(**inputs, **_LOGITS)
    assert type(out.cache) is PagedCache
    assert fused_layers(ran) == 3 * layers(model)
    assert ran.launches.count(("lm_head", "cpu")) == 3
    assert bool(quantized(model)) == is_quantized
    assert_close_in_fp32(torch.stack(out.logits), logits(oracle, inputs))


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "kimi_k25"])
@pytest.mark.parametrize("cache", [None, PagedCache])
def test_direct_calls_go_on_from_an_images_positions(name, cache, ran):
    plain = published.tiny(name)
    inputs = published.prompts(plain, [3, (4, 6), 2])

    def run(model, cache):
        first = model(**inputs, cache=cache, output_hidden_states=True)
        later = model(torch.tensor([[5]]), cache=first.cache)
        return torch.cat([first.logits, later.logits], 1), torch.stack(first.hidden_states)

    actual = run(patch(copy.deepcopy(plain), strict=True), cache and cache())
    assert fused_layers(ran) == 2 * layers(plain)
    for ours, theirs in zip(actual, run(plain, None), strict=True):
        assert_close_in_fp32(ours, theirs)


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str
)
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl"])
def test_other_ways_to_generate(name, options, ran):
    plain = published.tiny(name)
    inputs = published.prompts(plain, *RAGGED[:2])
    actual = logits(patch(copy.deepcopy(plain), strict=True), inputs, **options)
    assert fused_layers(ran) == 3 * layers(plain)
    assert_close_in_fp32(actual, logits(plain, inputs, **options))


@pytest.mark.parametrize("is_turned", [False, True])
def test_fp8_experts_that_are_stored_as_stacks(is_turned, tmp_path, ran):
    def stack(state):
        for key in [key for key in state if ".experts.0.down_proj." in key]:
            owner, _, last = key.partition(".0.down_proj.weight")
            for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                keys = [[f"{owner}.{n}.{x}_proj.weight{last}" for x in parts] for n in range(8)]
                whole = torch.stack([torch.cat([*map(state.pop, each)]) for each in keys])
                state[f"{owner}.{name}{last}"] = whole.mT.contiguous() if is_turned else whole

    oracle = published.write("qwen3_vl_moe", tmp_path, checkpoints.fp8(block=(32, 64)))
    checkpoints.edit_tensors(tmp_path / "model.safetensors", stack)
    model = torch_pypto.from_pretrained(tmp_path, strict=True, dtype=torch.float32)
    inputs = published.prompts(model, *RAGGED)
    actual = logits(model, inputs)
    assert ran.launches.count(("output_moe", "cpu")) == 3 * layers(model)
    assert_close_in_fp32(actual, logits(oracle, inputs))


@pytest.mark.parametrize("lm_head", [False, True])
def test_a_head_that_is_tied_to_the_embedding(lm_head, tmp_path):
    """As in the small Qwen3-VL and Qwen3.5 models."""
    model = published.tiny("qwen3_vl", torch.bfloat16, tie_word_embeddings=True)
    model.config.tie_word_embeddings = True
    model.lm_head.weight = model.get_input_embeddings().weight
    model.save_pretrained(tmp_path / "float")
    arguments = "quantize", tmp_path / "float", tmp_path / "int8", *["--lm-head"] * lm_head
    assert main(list(map(str, arguments))) == 0
    loaded, inputs = (
        torch_pypto.from_pretrained(tmp_path / "int8", strict=True),
        published.prompts(model, [5]),
    )
    assert (loaded.lm_head.weight is loaded.get_input_embeddings().weight) != lm_head
    assert logits(loaded, inputs).equal(logits(patch(quantize(model, lm_head=lm_head)), inputs))


def test_text_alone_runs_all_of_qwen3_vls_layers_in_one_call(monkeypatch):
    model, called = patch(published.tiny("qwen3_vl"), strict=True), []
    forward = type(model.model.language_model.layers[0].forward)
    original = forward.__call__
    monkeypatch.setattr(forward, "__call__", lambda *a, **k: called.append(1) or original(*a, **k))
    logits(model, published.prompts(model, [4]))
    assert not called
    logits(model, published.prompts(model, [2, (2, 2)]))
    assert len(called) == layers(model)  # in the prefill only


def test_kimis_own_code_is_not_run(tmp_path):
    published.write("kimi_k25", tmp_path)
    for module in ("configuration_kimi_k25", "modeling_kimi_k25", "configuration_deepseek"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('remote code ran')")
    model = torch_pypto.from_pretrained(tmp_path, strict=True)
    assert type(model).__module__.startswith("transformers.models.kimi_k25")


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "kimi_k25"])
def test_quantize_leaves_the_tower_and_saves_it(name, tmp_path, ran):
    model = quantize(published.tiny(name), bits=4)
    assert quantized(model)
    assert all(each.startswith("model.language_model.") for each in quantized(model))
    model.save_pretrained(tmp_path)
    loaded = torch_pypto.from_pretrained(tmp_path, strict=True, dtype=torch.float32)
    inputs = published.prompts(model, *RAGGED)
    actual = logits(loaded, inputs)
    assert fused_layers(ran) == 3 * layers(model)
    assert_close_in_fp32(actual, logits(model, inputs))


@each_tower
def test_the_commands(name, tmp_path, capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    source, target = tmp_path / "float", tmp_path / "int8"
    oracle = published.write(name, source)
    Qwen2Tokenizer(vocab={"a": 2, "b": 3, "<|endoftext|>": 0, "c": 1}, merges=[]).save_pretrained(
        source
    )
    run("quantize", source, target)
    found = run("generate", target, "ab", "--max-new-tokens", 2, "--strict")
    assert found["layers_fused"] == found["layers"] == layers(oracle)
    assert run("check", source, "--context", 5)["ok"]
    assert not run("explain", source, "--patch")["refusals"]
    converted, expected = (
        each.state_dict()
        for each in (
            torch_pypto.from_pretrained(target),
            quantize(published.tiny(name, torch.bfloat16)),
        )
    )
    assert converted.keys() == expected.keys()
    assert not [x for x in expected if not converted[x].float().equal(expected[x].float())]


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")
def test_features_between_layers_on_the_pypto_kernels(ran):
    plain = published.tiny("qwen3_vl", torch.bfloat16, num_hidden_layers=2)
    inputs = published.prompts(plain, [2, (4, 4), 3], [6])

    def run(model):
        return model(**inputs).logits[inputs["attention_mask"].bool()].float()

    actual, exact = (
        run(patch(copy.deepcopy(plain), "sim", strict=True)),
        run(copy.deepcopy(plain).float()),
    )
    assert ran.launches == [("prefill_layer", "sim")] * 2 + [("lm_head", "sim")]
    assert (actual - exact).norm() <= 1.5 * (run(plain) - exact).norm()
