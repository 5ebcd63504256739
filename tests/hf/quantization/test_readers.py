"""Each layout's files, read without a model."""

import json
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.helpers import checkpoints, deepseek
from tests.helpers.checkpoints import WRITERS, apart, edit_json, edit_tensors, write
from tests.helpers.models import tiny
from torch_pypto._hf.quantization.loading import Source
from torch_pypto._hf.quantization.readers import projections

UP = "model.layers.0.mlp.up_proj"


@cache
def small():
    """Its widths leave short blocks and groups, and its inner one fits no format."""
    return tiny(num_hidden_layers=1, hidden_size=160, intermediate_size=136, head_dim=32)


def opened(folder):
    return Source(str(folder), {}).open()


def assert_stands_for(checkpoint, oracle):
    found = {name: stored.read() for name, stored in checkpoint.tensors.items()}
    found |= {f"{name}.weight": each.matrix() for name, each in checkpoint.projections.items()}
    for name, exact in apart(oracle).items():
        assert torch.equal(found[name], exact), name


@pytest.mark.parametrize("name", sorted(WRITERS.keys() - {"deepseek_v4"}))
def test_the_values_are_those_that_the_codes_stand_for(name, tmp_path, monkeypatch):
    monkeypatch.setattr(projections, "_CHUNK_CODES", 160 * 100)
    oracle = write(small(), tmp_path, WRITERS[name], shards=3)
    assert_stands_for(checkpoint := opened(tmp_path), oracle)
    assert len(checkpoint.projections) == 7
    up, rows, columns = checkpoint.projections[UP], slice(11, 131), slice(80, 144)
    up.format.check("up", up.read())
    exact = oracle.get_submodule(UP).weight
    assert torch.equal(up.matrix(rows, columns), exact[rows, columns])
    if not up.has_order:
        part = up.read()._replace(values=up.values(rows, columns), scale=up.scale(rows, columns))
        assert torch.equal(up.format.decode(part), exact[rows, columns])


def test_deepseeks_names_are_those_that_transformers_reads(tmp_path):
    model = deepseek.tiny("deepseek_v4", n_routed_experts=2)
    oracle = write(model, tmp_path, WRITERS["deepseek_v4"])
    assert_stands_for(checkpoint := opened(tmp_path), oracle)
    assert {each.format.name for each in checkpoint.projections.values()} == {"fp8", "fp4"}
    write(model, tmp_path, WRITERS["deepseek_v4"], skip="")
    edit_json(tmp_path / "config.json", lambda config: config.pop("quantization_config"))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("bits", [4, 8])
def test_packing_is_compressed_tensors_own(bits):
    from compressed_tensors.compressors import pack_to_int32

    matrix = torch.randn(20, 64)
    signed, packed = (
        checkpoints.compressed_int(bits, 32, False, packed).encode("", matrix)[0]
        for packed in (False, True)
    )
    assert torch.equal(packed["weight_packed"], pack_to_int32(signed["weight"], bits))
    zeros = pack_to_int32(signed["weight_zero_point"], bits, packed_dim=0)
    assert torch.equal(packed["weight_zero_point"], zeros)


def test_a_zero_of_0_wraps_around_in_gptqs_first_version(tmp_path):
    model = tiny(num_hidden_layers=1)
    model.get_submodule(UP).weight[::3].abs_()
    oracle = write(model, tmp_path, WRITERS["gptq"])
    assert_stands_for(checkpoint := opened(tmp_path), oracle)
    assert not checkpoint.projections[UP].scale()[::3, :, 1].any()


def test_each_target_has_its_own_scheme_also_inside_text_config(tmp_path):
    rest, own = WRITERS["compressed_w4a16"], WRITERS["compressed_w8a16"]
    groups = {"a": rest.scheme["config_groups"]["group_0"]}
    groups["b"] = own.scheme["config_groups"]["group_0"] | {"targets": ["re:.*up_proj$"]}
    mixed = checkpoints.Writer(
        rest.scheme | {"config_groups": groups},
        lambda name, matrix: (own if name == UP else rest).encode(name, matrix),
    )
    oracle, config = write(small(), tmp_path, mixed), tmp_path / "config.json"
    config.write_text(json.dumps({"text_config": json.loads(config.read_text())}))
    assert_stands_for(opened(tmp_path), oracle)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("fp8", {"fmt": "e5m2"}, "FP8 with fmt='e5m2'"),
        ("fp8", {"weight_block_size": [128]}, r"FP8 with weight_block_size=\[128\]"),
        ("fp8", {"rotation": "hadamard"}, "FP8 with rotation='hadamard'"),
        ("awq", {"version": "gemv"}, "AWQ with version='gemv'"),
        ("awq", {"backend": "llm-awq"}, "AWQ with backend='llm-awq'"),
        ("gptq", {"bits": 3}, "GPTQ with bits=3"),
        ("gptq", {"checkpoint_format": "marlin"}, "GPTQ with checkpoint_format='marlin'"),
        ("gptq", {"format": "gptq_v2"}, "GPTQ with format='gptq_v2'"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 8}}}, "GPTQ with dynamic="),
        ("compressed_w4a16", {"format": "nvfp4-pack-quantized"}, "the format nvfp4"),
        ("compressed_w4a16", {"lookup": True}, "compressed-tensors with lookup=True"),
    ],
)
def test_an_option_that_is_not_read_is_named_before_any_shard_is(name, change, named, tmp_path):
    config = {"quantization_config": WRITERS[name].scheme | change}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"is quantised with {named}"):
        opened(tmp_path)


def _set(part, change):
    return lambda state: state.update({f"{UP}.{part}": change(state[f"{UP}.{part}"]).clone()})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("fp8", lambda s: s.pop(f"{UP}.weight_scale_inv"), f"has no {UP}.weight_scale_inv"),
        ("fp8", _set("weight_scale_inv", lambda x: x[:1]), r"is \[1, 2\], and must be \[2, 2\]"),
        ("fp8", _set("weight_scale_inv", lambda x: x / 0), f"scale of {UP} is not all finite"),
        ("fp8", _set("weight", lambda x: x.bfloat16()), "weight_scale_inv, which is no part"),
        ("fp8", _set("weight", lambda x: x.to(torch.float8_e5m2)), "weight is torch.float8_e5m2"),
        ("modelslim_mxfp8", _set("weight_scale", lambda x: x | 255), "is not all finite"),
        ("modelslim_w4a8", _set("weight_offset", lambda x: x + 1), "weight_offset is not zero"),
        ("awq", lambda s: s.pop(f"{UP}.qzeros"), f"has no {UP}.qzeros"),
        ("gptq_act_order", lambda s: s.pop(f"{UP}.g_idx"), f"has no {UP}.g_idx"),
        ("gptq", _set("g_idx", torch.zeros_like), "g_idx does not put 64 inputs in each group"),
        ("gptq_symmetric", _set("qzeros", lambda x: x + 1), "does not hold the zeros of sym=True"),
        ("compressed_w4a16", _set("weight_shape", lambda x: x.flip(0)), r"packed is \[136, 20\]"),
    ],
)
def test_a_wrong_part_is_named_before_any_codes_are_read(name, change, message, tmp_path):
    write(small(), tmp_path, WRITERS[name], skip="attn|gate|down")
    edit_tensors(next(tmp_path.glob("*.safetensors")), change)
    with pytest.raises(ValueError, match=message):
        opened(tmp_path).check_scales()
