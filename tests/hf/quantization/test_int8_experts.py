"""A8W8 for the models with latent attention and experts."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers.checkpoints import edit_tensors
from tests.helpers.deepseek import tiny
from tests.helpers.int8 import assert_right_in_int8, int8_names, is_same_state
from tests.helpers.models import forced_logits, prompts
from tests.hf.families.test_deepseek import EXECUTOR, launches
from torch_pypto import from_pretrained, patch, quantize
from torch_pypto._ops.weights import quantize_rows

IDS, MASK = prompts(21, 9)
# Every expert is chosen, since int8's own error is enough to tip a choice.
NO_CHOICES = {"num_experts_per_tok": 8, "topk_group": 2, "index_topk": 64}
each_family = pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "deepseek_v32"])


def run(model):
    return forced_logits(model, IDS, MASK, 4)


@each_family
def test_patch(family, ran):
    unfused = quantize(tiny(family, **NO_CHOICES))
    actual = forced_logits(patch(copy.deepcopy(unfused), EXECUTOR, True), IDS, MASK, 4, "paged")
    assert ran.launches == launches(family, 5)
    assert_right_in_int8(actual, unfused, run)


def test_what_becomes_int8():
    model = quantize(tiny("deepseek_v32"), skip="layers.0").to(torch.bfloat16)
    assert {name.rpartition(".")[2] for name in int8_names(model)} == {
        *("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "wq_b", "wk"),
        *("experts", "gate_proj", "up_proj", "down_proj"),
    }
    assert model.model.layers[1].mlp.experts.down_proj_scale.dtype == torch.float32


def test_what_is_refused():
    with pytest.raises(ValueError, match="int8 experts use SiLU"):
        quantize(tiny("qwen3_moe", hidden_act="gelu"))


@each_family
def test_a_checkpoint_has_each_expert_apart(family, tmp_path):
    skip = ["layers.0.mlp.experts"] if family == "qwen3_moe" else []
    model = quantize(tiny(family), skip=skip)
    model.save_pretrained(tmp_path / "a")
    stored, experts = load_file(tmp_path / "a/model.safetensors"), model.model.layers[1].mlp.experts
    name = "model.layers.1.mlp.experts.3.up_proj.weight"
    assert torch.equal(stored[name], experts.gate_up_proj[3, 64:])
    assert torch.equal(stored[f"{name}_scale"], experts.gate_up_proj_scale[3, 64:])
    config = json.loads((tmp_path / "a/config.json").read_text())["quantization_config"]
    floats = {name for name, each in stored.items() if each.is_floating_point() and each.dim() == 2}
    wanted = {name.removesuffix(".weight") for name in floats if name.endswith(".weight")}
    assert set(config["ignore"]) == wanted - {"model.embed_tokens"}
    from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    assert is_same_state(from_pretrained(tmp_path / "b"), model)


def test_reads_modelslim_with_every_projection_in_int8_and_a_prediction_layer(tmp_path, ran):
    model = quantize(tiny("deepseek_v3", **NO_CHOICES))
    up = model.model.layers[0].self_attn.kv_b_proj.weight
    codes, scale = quantize_rows(up)
    up.copy_(codes * scale)
    extra = {}
    for name in ("model.layers.0.self_attn.kv_b_proj", "model.layers.61.eh_proj"):
        extra |= {f"{name}.weight": codes.to(torch.int8), f"{name}.weight_scale": scale.clone()}
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").rename(weights := tmp_path / "quant_model_weights.safetensors")
    edit_tensors(weights, lambda state: state.update(extra))
    labels = {
        name: "W8A8_DYNAMIC" if each.dtype == torch.int8 else "FLOAT"
        for name, each in load_file(weights).items()
    }
    (tmp_path / "quant_model_description.json").write_text(json.dumps(labels))
    loaded = from_pretrained(tmp_path, executor=EXECUTOR, strict=True)
    assert is_same_state(loaded, model)
    forced_logits(loaded, IDS, MASK, 1, "paged")
    assert ran.launches == launches("deepseek_v3", 2)


def test_a_missing_expert_is_named(tmp_path):
    quantize(tiny("qwen3_moe")).save_pretrained(tmp_path)
    name = "model.layers.1.mlp.experts.5.down_proj"
    edit_tensors(tmp_path / "model.safetensors", lambda state: state.pop(f"{name}.weight"))
    with pytest.raises(ValueError, match=f"{name} is missing or not int8"):
        from_pretrained(tmp_path)
