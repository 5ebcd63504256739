"""`quantize(model, bits=4)`, and quantising what is quantised already."""

import copy
import json

import pytest
import torch
import transformers

from benchmarks.perplexity import q4_0
from tests.helpers import deepseek
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts, step, tiny
from tests.helpers.values import assert_same_values, error, formats, values, widened
from torch_pypto import from_pretrained, patch, quantize
from torch_pypto._hf.quantization.rounding import encode
from torch_pypto._ops.weights import INT4

IDS, MASK = prompts(12, 7)
UP = "model.layers.1.mlp.up_proj.weight"


def test_every_group_is_nearer_than_by_q4_0():
    matrix = torch.randn(1100, 256, generator=torch.Generator().manual_seed(0))  # two chunks
    ours, theirs = (
        (INT4.decode(weight) - matrix).view(-1, 32).square().sum(1)
        for weight in (encode(matrix, INT4, torch.float32), q4_0(matrix))
    )
    assert (ours <= 1.01 * theirs).all() and ours.sum() < 0.92 * theirs.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_empty_tiny_and_huge_groups(dtype):
    sizes = torch.tensor([0, 1e-8, 1e-3, 1e4])[:, None]
    matrix = (torch.linspace(-1, 0.7, 32) * sizes).to(dtype)
    found = INT4.decode(weight := encode(matrix, INT4, dtype))
    assert weight.scale.dtype == dtype and not found[0].any()
    assert ((found - matrix).abs() <= 0.1 * sizes + 1e-8).all()


def test_a_channel_that_an_mlp_makes_large_is_rounded_with_more_care():
    model = tiny()
    model.model.layers[0].mlp.down_proj.weight[5] *= 100
    before = model.get_parameter(UP).clone()
    blind = INT4.decode(encode(before, INT4, torch.float32))
    ours = values(quantize(model, bits=4))[UP]
    assert error(ours[:, 5], before[:, 5]) < 0.5 * error(blind[:, 5], before[:, 5])


def test_it_fuses_and_is_the_model_that_its_codes_stand_for(ran):
    model = quantize(tiny(tie_word_embeddings=True), bits=4, skip="k_proj", lm_head=True)
    assert [*formats(model).values()] == ["int4"] * 13
    actual = forced_logits(patch(copy.deepcopy(model), strict=True), IDS, MASK, 2, "paged")
    assert ran.launches == step(op="prefill_layer") + step() * 2
    assert_close_in_fp32(actual, forced_logits(widened(model), IDS, MASK, 2))


def test_transformers_and_we_read_the_same_values(tmp_path):
    """down_proj's 176 inputs are in groups of 16, and so have a scheme of their own."""
    model = quantize(tiny("qwen2", torch.bfloat16), bits=4, skip="k_proj", lm_head=True)
    model.save_pretrained(tmp_path)
    assert_same_values(from_pretrained(tmp_path), model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs(IDS)  # which decompresses the weights
    for name, value in values(model).items():
        assert torch.equal(theirs.state_dict()[name], value.bfloat16()), name
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    first = config["config_groups"]["group_0"]
    assert config["format"] == first["format"] == "pack-quantized"
    assert (first["targets"], first["input_activations"]) == (["Linear", "re:.*lm_head"], None)
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": 32}
    assert wanted.items() <= first["weights"].items()


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        ("deepseek_v4", 8),
        ("deepseek_v4", 4),
        ("deepseek_v32", 4),
        pytest.param("qwen3_moe", 4, marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", 4, marks=pytest.mark.thorough),
    ],
)
def test_each_family_is_quantised_saved_and_fused(family, bits, tmp_path, ran):
    model = deepseek.tiny(family)
    before = copy.deepcopy(model.state_dict())
    quantize(model, bits=bits).save_pretrained(tmp_path)
    assert any("experts.down_proj" in name for name in formats(model))
    after = values(model)
    for name in formats(model):
        assert error(after[name], before[name]) < {8: 0.01, 4: 0.1}[bits]
    loaded = from_pretrained(tmp_path, strict=True)
    assert_same_values(loaded, model)
    actual = forced_logits(loaded, IDS, MASK, 1, "paged")
    assert {executor for _, executor in ran.launches} == {"cpu"}
    assert "int8_linear" not in dict(ran.launches)
    if bits == 4:
        assert_close_in_fp32(actual, forced_logits(widened(model), IDS, MASK, 1))


def test_what_deepseek_v4_has_quantised():
    names = formats(quantize(deepseek.tiny("deepseek_v4")))
    assert {name.partition("self_attn.")[2].removesuffix(".weight") for name in names} == {
        *("", "q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "compressor.indexer.q_b_proj")
    }


@pytest.mark.parametrize("bits", [3, 16, "4", 4.0, None])
def test_other_bits_are_refused(bits):
    with pytest.raises(ValueError, match="bits must be 8 or 4"):
        quantize(tiny(), bits=bits)


def test_a_width_that_no_group_divides_is_named():
    model = tiny(intermediate_size=40)
    with pytest.raises(ValueError, match=r"down_proj has 40 inputs, .* skip down_proj"):
        quantize(model, bits=4)
    assert not formats(model)
    assert len(formats(quantize(model, bits=4, skip="down_proj"))) == 12


def test_other_codes_are_kept_only_if_they_are_named():
    model = quantize(tiny(), skip="self_attn")
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"gate_proj is int8 already, .* `skip`"):
        quantize(model, bits=4)
    assert_same_values(model, before)
    quantize(model, bits=4, skip="mlp")
    assert {("mlp" in name, form) for name, form in formats(model).items()} == {
        (True, "int8"),
        (False, "int4"),
    }
    before = copy.deepcopy(model)
    assert_same_values(quantize(model, bits=4, skip="mlp"), before)
