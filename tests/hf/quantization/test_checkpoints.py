"""W8A8 checkpoints, read and written."""

import json
import os
import pathlib
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM

from tests.helpers.checkpoints import edit_json, edit_tensors
from tests.helpers.int8 import (
    assert_right_in_int8,
    dequantized,
    int8_names,
    is_same_state,
    tiny_int8,
)
from tests.helpers.models import prompts, rms, step, tiny
from torch_pypto import FusionWarning, from_pretrained, patch, quantize
from torch_pypto._hf import compat

IDS, _ = prompts(24, 24)
loads_int8 = pytest.mark.skipif(not compat.LOADS_INT8, reason="needs transformers 5")


def logits(model):
    return model(IDS).logits.float()


def written_by_the_library(folder, weights=None, inputs=None, ignore=(), **saving):
    """The steps of llmcompressor's QuantizationModifier, with min-max observers."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model, ranges = tiny("qwen2", tie_word_embeddings=True), {}
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    hooks = [
        each.register_forward_pre_hook(lambda m, args: ranges.update({m: args[0].aminmax()}))
        for each in linears
    ]
    model(IDS)
    for hook in hooks:
        hook.remove()
    scheme = quantization.QuantizationScheme(
        targets=["Linear"],
        weights={"strategy": "channel"} | (weights or {}),
        input_activations=inputs or {"strategy": "token", "dynamic": True},
    )
    config = quantization.QuantizationConfig(
        config_groups={"group_0": scheme}, ignore=["lm_head", *ignore]
    )
    quantization.apply_quantization_config(model, config)
    for linear in (each for each in linears if hasattr(each, "weight_scale")):
        by_row = {"dim": 1, "keepdim": True} if scheme.weights.strategy == "channel" else {}
        found = {"weight": calculate_qparams(*linear.weight.aminmax(**by_row), scheme.weights)}
        if inputs:
            found["input"] = calculate_qparams(*ranges[linear], scheme.input_activations)
        for side, (scale, zero) in found.items():
            getattr(linear, f"{side}_scale").copy_(scale)
            if hasattr(linear, f"{side}_zero_point"):
                getattr(linear, f"{side}_zero_point").copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)


def assert_agrees_with_transformers(ours, folder):
    """The weights are the same. Each side rounds activations in its own way, and ours no worse."""
    theirs, exact = AutoModelForCausalLM.from_pretrained(folder), dequantized(ours)
    expected = logits(theirs)  # which decompresses the weights
    for name, weight in exact.state_dict().items():
        torch.testing.assert_close(theirs.state_dict()[name], weight.to(theirs.dtype))
    with pytest.MonkeyPatch.context() as context:
        context.delitem(vars(exact.model), "forward", raising=False)
        exact_logits = logits(exact)
    assert rms(logits(ours) - exact_logits) <= 1.2 * rms(expected - exact_logits)
    assert rms(logits(ours) - expected) <= 0.1 * rms(expected)


@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"ignore": ["re:.*down_proj"], "max_shard_size": "100KB"},
        {"inputs": {"strategy": "tensor"}, "weights": {"strategy": "tensor"}},
        {"inputs": {"strategy": "tensor", "symmetric": False}},
    ],
    ids=["dynamic", "sharded_with_floats", "static", "static_asymmetric"],
)
def test_reads_what_compressed_tensors_wrote(kind, tmp_path, ran):
    written_by_the_library(tmp_path, **kind)
    model = from_pretrained(tmp_path, strict=True)
    assert len(int8_names(model)) == (12 if "ignore" in kind else 14)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    logits(model)
    assert ran.launches == step(op="prefill_layer")
    assert_agrees_with_transformers(model, tmp_path)


@pytest.mark.parametrize("lm_head", [False, True])
def test_transformers_reads_what_we_wrote(lm_head, tmp_path):
    model = tiny_int8(
        "qwen2", torch.bfloat16, skip="down_proj", lm_head=lm_head, tie_word_embeddings=True
    )
    model.generation_config.max_new_tokens = 17
    model.save_pretrained(tmp_path / "a" / "b", max_shard_size="100KB")
    assert_agrees_with_transformers(model, tmp_path / "a" / "b")
    again = from_pretrained(tmp_path / "a" / "b")
    assert is_same_state(again, model) and again.generation_config.max_new_tokens == 17
    again.save_pretrained(tmp_path / "c")
    assert is_same_state(from_pretrained(tmp_path / "c"), model)


def test_patch_points_away_from_transformers_reading(tmp_path):
    tiny_int8().save_pretrained(tmp_path)
    with pytest.warns(FusionWarning, match="load it with torch_pypto.from_pretrained"):
        logits(patch(AutoModelForCausalLM.from_pretrained(tmp_path)))


def as_modelslim(model, folder, label, sharded=False, legacy=False):
    """The tensors that msModelSlim's savers write for such a model."""
    state, labels = {}, {"model_quant_type": label, "version": "1.0.0", "metadata": {}}

    def put(name, tensor, kind):
        state[name], labels[name] = tensor.clone(), kind

    for name, tensor in model.state_dict().items():
        owner, _, part = name.rpartition(".")
        if owner not in int8_names(model):
            put(name, tensor, "FLOAT")
            if "norm" in owner and part == "weight":
                put(f"{owner}.bias", torch.zeros_like(tensor), "FLOAT")
            if "norm" in owner and legacy:
                put(f"{owner}.module.{part}", tensor, label)
    for name in int8_names(model):
        linear = model.get_submodule(name)
        put(f"{name}.weight", linear.weight, label)
        if label != "W8A8":
            put(f"{name}.weight_scale", linear.weight_scale, label)
            put(f"{name}.weight_offset", torch.zeros_like(linear.weight_scale), label)
        if label != "W8A8_DYNAMIC":
            scale, offset = torch.tensor([0.03]), torch.tensor([-11.0])
            product = scale * linear.weight_scale[:, 0]
            bias = 0 if linear.bias is None else linear.bias
            steps = bias / product - linear.weight.float().sum(1) * offset
            if model.dtype != torch.bfloat16:
                product = product.view(torch.int32).long()
            put(f"{name}.input_scale", scale, label)
            put(f"{name}.input_offset", offset, label)
            put(f"{name}.deq_scale", product, label)
            put(f"{name}.quant_bias", steps.round().int(), label)
        if linear.bias is not None and not (legacy and label == "W8A8"):
            put(f"{name}.bias", linear.bias.float(), "FLOAT")

    suffix = f"_{label.lower()}" if legacy else ""
    stem = f"quant_model_weight{suffix or 's'}"
    places = {
        name: f"{stem}-{i % 2 + 1:05}-of-00002.safetensors" if sharded else f"{stem}.safetensors"
        for i, name in enumerate(state)
    }
    for file in set(places.values()):
        save_file({name: state[name] for name in state if places[name] == file}, folder / file)
    if sharded:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    description = folder / f"quant_model_description{suffix}.json"
    description.write_text(json.dumps(labels, indent=1), "utf-8-sig", newline="\r\n")
    model.config.dtype = model.dtype
    model.config.save_pretrained(folder)


def shifted(dtype):
    """As after outlier suppression: norms have biases, and so have the projections behind them."""
    model = tiny_int8(dtype=dtype, norm_biases=True, skip="layers.0.mlp", lm_head=False)
    for name, module in model.named_modules():
        if name.endswith(("q_proj", "v_proj", "up_proj")):
            module.bias = nn.Parameter(torch.randn(module.out_features, dtype=dtype), False)
    return model


@loads_int8
@pytest.mark.compat
@pytest.mark.parametrize(
    ("label", "dtype", "layout"),
    [
        ("W8A8_DYNAMIC", torch.bfloat16, {}),
        ("W8A8", torch.bfloat16, {"sharded": True}),
        ("W8A8", torch.float16, {"legacy": True}),
        ("W8A8_MIX", torch.float16, {"sharded": True, "legacy": True}),
    ],
)
def test_reads_modelslim(label, dtype, layout, tmp_path, ran):
    model = shifted(dtype)
    as_modelslim(model, tmp_path, label, **layout)
    loaded = from_pretrained(tmp_path, strict=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    actual = logits(loaded)
    assert ran.launches == step(op="prefill_layer")
    assert_right_in_int8(actual, model, logits)


@loads_int8
@pytest.mark.compat
def test_no_float_weight_is_ever_made(tmp_path):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and out.is_floating_point() and not out.is_meta:
                shapes.add(out.shape)
            return out

    model, shapes = tiny_int8(dtype=torch.bfloat16), set()
    as_modelslim(model, tmp_path, "W8A8")
    with Watch():
        from_pretrained(tmp_path)
    assert shapes
    assert not shapes & {m.weight.shape for n, m in model.named_modules() if n.endswith("_proj")}


@pytest.mark.compat
def test_int8_is_refused_where_transformers_would_round_its_scales(tmp_path, monkeypatch):
    as_modelslim(tiny_int8(), tmp_path, "W8A8_DYNAMIC")
    monkeypatch.setattr(compat, "LOADS_INT8", False)
    with pytest.raises(ImportError, match="needs transformers 5"):
        from_pretrained(tmp_path)


@loads_int8
@pytest.mark.compat
def test_a_plain_checkpoint_and_transformers_arguments(tmp_path, ran):
    (tmp_path / "int8").mkdir()
    as_modelslim(tiny_int8(dtype=torch.bfloat16), tmp_path / "int8", "W8A8_DYNAMIC")
    tiny(dtype=torch.bfloat16).save_pretrained(tmp_path / "plain")
    for name in ("int8", "plain"):
        assert from_pretrained(tmp_path / name).dtype == torch.bfloat16
        model = from_pretrained(
            tmp_path,
            subfolder=name,
            executor="reference",
            dtype=torch.float32,
            attn_implementation="eager",
            device_map="cpu",
        )
        assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
        assert not model.training
        logits(model)
        assert ran.launches[-3:] == [(op, "reference") for op, _ in step(op="prefill_layer")]


def test_codes_that_were_loaded_as_floats_are_refused(tmp_path):
    tiny_int8().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    with pytest.raises(ValueError, match=r"q_proj holds int8 codes that were loaded as torch\.f"):
        patch(AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("make", [tiny, tiny_int8])
def test_an_unknown_activation_is_named(make, tmp_path):
    make().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(hidden_act="SiLU"))
    with pytest.raises(ValueError, match=r"config\.json has hidden_act 'SiLU', unknown"):
        from_pretrained(tmp_path)


def _group(weights, inputs):
    return {"config_groups": {"group_0": {"weights": weights, "input_activations": inputs}}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (_group({"type": "float", "num_bits": 4}, None), "WFP4A16"),
        (_group({"num_bits": 4}, {"num_bits": 4}), "W4A4"),
        (
            _group({"strategy": "tensor_group"}, {"num_bits": 8}),
            "W8A8 with strategy='tensor_group'",
        ),
        ({"format": "marlin-24"}, "the format marlin-24"),
    ],
)
def test_another_scheme_is_named(changes, named, tmp_path):
    tiny_int8().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda c: c["quantization_config"].update(changes))
    with pytest.raises(ValueError, match=f"is quantised with {named},"):
        from_pretrained(tmp_path)


def test_another_modelslim_label_is_named(tmp_path):
    as_modelslim(tiny_int8(), tmp_path, "W4A4_DYNAMIC")
    with pytest.raises(ValueError, match="is quantised with W4A4_DYNAMIC"):
        from_pretrained(tmp_path)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop(f"{UP}.weight_scale"), f"has no {UP}.weight_scale"),
        (lambda s: s.pop("model.norm.weight"), "has no model.norm.weight"),
        (lambda s: s[f"{UP}.weight_scale"].fill_(torch.nan), "not all finite"),
        (lambda s: s.update({f"{UP}.weight_scale": torch.ones(176, 2)}), r"is \[176, 2\]"),
        (lambda s: s.update({f"{UP}.weight_zero_point": torch.ones(176, 1)}), "asymmetric"),
        (lambda s: s.update({f"{UP}.weight": s[f"{UP}.weight"][:, :8].clone()}), "config.json"),
        (lambda s: s.update({f"{UP}.smooth": torch.ones(3)}), f"has {UP}.smooth, which"),
    ],
)
def test_a_wrong_tensor_is_named(change, message, tmp_path):
    tiny_int8().save_pretrained(tmp_path)
    edit_tensors(tmp_path / "model.safetensors", change)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("make", [tiny, tiny_int8])
def test_a_short_or_missing_shard_is_named(make, tmp_path):
    make().save_pretrained(tmp_path, max_shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    os.truncate(shard, shard.stat().st_size - 100)
    with pytest.raises(ValueError, match=f"{shard.name} is damaged or cut short"):
        from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_a_save_that_stops_leaves_the_folder_as_it_was(error, tmp_path, monkeypatch):
    save, model = transformers.PreTrainedModel.save_pretrained, tiny_int8()

    def stop(*args, **kwargs):
        save(*args, **kwargs)
        raise error

    (tmp_path / "notes.txt").write_text("mine")
    with monkeypatch.context() as context:
        context.setattr(transformers.PreTrainedModel, "save_pretrained", stop)
        for folder in (tmp_path, tmp_path / "new"):
            with pytest.raises(error):
                model.save_pretrained(folder)
            assert os.listdir(tmp_path) == ["notes.txt"]
    model.save_pretrained(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_checkpoint_is_never_overwritten(tmp_path):
    tiny().save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="already holds a checkpoint"):
        tiny_int8().save_pretrained(tmp_path)
    assert is_same_state(from_pretrained(tmp_path), tiny())


def test_a_bias_that_other_readers_would_drop_is_not_saved(tmp_path):
    with pytest.raises(ValueError, match=r"bias cannot be saved"):
        shifted(torch.bfloat16).save_pretrained(tmp_path)
    assert not os.listdir(tmp_path)


@loads_int8
def test_the_decoder_alone_is_saved_as_int8(tmp_path):
    model = tiny_int8(dtype=torch.bfloat16)
    model.model.save_pretrained(tmp_path)
    expected = model.model(IDS).last_hidden_state.float()
    actual = transformers.AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state.float()
    assert rms(actual - expected) <= 0.1 * rms(expected)


def test_a_float_model_around_an_int8_part_writes_no_weights(tmp_path):
    model = tiny()
    quantize(model.model)
    with pytest.raises(ValueError, match="quantize on the whole model"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    quantize(model).save_pretrained(tmp_path / "whole")


@pytest.mark.parametrize("option", [{"variant": "small"}, {"state_dict": {}}], ids=list)
def test_a_save_that_would_not_load_is_refused(option, tmp_path):
    with pytest.raises(ValueError, match=next(iter(option))):
        tiny_int8().save_pretrained(tmp_path / "out", **option)
    assert not os.listdir(tmp_path)


@loads_int8
def test_a_retry_works_wherever_a_save_was_killed(tmp_path, monkeypatch):
    """A killed process leaves the folder as it stood, so it is copied before each file moves."""
    model, folder, move, killed = tiny_int8(), tmp_path / "out", pathlib.Path.replace, []

    def replace(source, target):
        killed.append(shutil.copytree(folder, tmp_path / str(len(killed))))
        return move(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(pathlib.Path, "replace", replace)
        model.save_pretrained(folder, max_shard_size="200KB")
    assert len(killed) > 3
    for each in killed:
        model.save_pretrained(each)
        assert sorted(os.listdir(each)) == [
            "config.json",
            "generation_config.json",
            "model.safetensors",
        ]
    assert is_same_state(from_pretrained(killed[-1]), model)
