"""Qwen3.5 and Qwen3-Next in each weight format, with and without a vision tower."""

import copy

import pytest
import torch

from tests.helpers import checkpoints, gated_delta, published
from tests.helpers.checkpoints import WRITERS, write
from tests.helpers.int8 import assert_right_in_int8, int8_names, is_same_state
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts, rms
from tests.helpers.twins import fused_layers
from torch_pypto import from_pretrained, patch, quantize
from torch_pypto._hf.quantization import importance
from torch_pypto._tools.cli.main import main

IDS, MASK = prompts(12, 7)
DENSE, MIXED, PACKED = gated_delta.SHAPES
GATES = "in_proj_(a|b|ba)$"
thorough = pytest.mark.thorough


def run(model, cache="dynamic"):
    return forced_logits(model, IDS, MASK, 2, cache)


def assert_gates_are_floats(model):
    last = {name.rpartition(".")[2] for name in int8_names(model) if "linear_attn" in name}
    assert last in ({"in_proj_qkv", "in_proj_z", "out_proj"}, {"in_proj_qkvz", "out_proj"})
    assert not any(name.endswith("gate") or "visual" in name for name in int8_names(model))


@pytest.mark.parametrize(
    ("family", "name", "skip"),
    [
        (DENSE, "gptq_act_order", "^$"),
        (PACKED, "fp8", GATES),
        *(
            pytest.param(family, name, GATES, marks=thorough)
            for family in gated_delta.SHAPES
            for name in ("awq", "gptq_8", "compressed_w4a16", "compressed_fp8_block")
        ),
        pytest.param(MIXED, "modelslim_w4a8", "^$", marks=thorough),
    ],
)
def test_checkpoints_load_and_fuse(family, name, skip, tmp_path, ran):
    oracle = write(gated_delta.tiny(family), tmp_path, WRITERS[name], 2, skip)
    model = from_pretrained(tmp_path, executor="cpu", strict=True)
    assert_close_in_fp32(run(model, "paged"), run(oracle))
    assert fused_layers(ran) == 3 * 3
    assert_gates_are_floats(model)


@pytest.mark.parametrize(
    ("writer", "options", "only"),
    [
        (checkpoints.fp8(), {"weight_per_tensor": False, "act_per_tensor": False}, "language"),
        (
            checkpoints.gptq(sym=True),
            {"dynamic": {"lm_head": {}, "-:.*attn.*": {}, "-:.*shared_expert.*": {}}},
            r"\.experts\.",
        ),
    ],
    ids=["fp8", "gptq"],
)
def test_the_schemes_of_qwens_own_releases(writer, options, only, tmp_path, ran):
    writer = writer._replace(scheme=writer.scheme | options)
    oracle = published.write("qwen3_5_moe", tmp_path, writer, only)
    model = from_pretrained(tmp_path, executor="cpu", strict=True, dtype=torch.float32)
    assert_close_in_fp32(run(model, "paged"), run(oracle))
    assert fused_layers(ran) == 4 * 3 and int8_names(model)


@pytest.mark.parametrize(
    ("family", "bits"),
    [
        (MIXED, 8),
        (PACKED, 4),
        *(
            pytest.param(*case, marks=thorough)
            for case in ((DENSE, 8), (DENSE, 4), (MIXED, 4), (PACKED, 8))
        ),
    ],
)
def test_quantized_models_fuse_and_are_saved(family, bits, tmp_path, ran):
    # With every expert chosen, rounding changes no choice.
    chosen = {} if family == DENSE else {"num_experts_per_tok": 8}
    plain = gated_delta.tiny(family, initializer_range=0.04, **chosen)
    unfused = quantize(copy.deepcopy(plain), bits=bits)
    assert_gates_are_floats(unfused)
    unfused.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, executor="cpu", strict=True)
    assert is_same_state(model, unfused)
    actual = run(model, "paged")
    assert fused_layers(ran) == 3 * 3
    if bits == 8:
        assert_right_in_int8(actual, unfused, run)
    else:
        assert_close_in_fp32(actual, run(unfused))
        assert rms(actual - run(plain)) < 0.5 * rms(actual)


@pytest.mark.parametrize(
    ("name", "bits"), [("qwen3_5_moe", 4), pytest.param("qwen3_5", 8, marks=thorough)]
)
def test_the_command_writes_what_quantize_makes(name, bits, tmp_path, ran):
    published.write(name, source := tmp_path / "float")
    assert main(["quantize", str(source), str(tmp_path / "out"), "--bits", str(bits)]) == 0
    model = quantize(from_pretrained(source), bits=bits)
    model.save_pretrained(tmp_path / "saved")
    for folder in ("out", "saved"):
        assert is_same_state(from_pretrained(tmp_path / folder), model)
    assert_gates_are_floats(model)
    run(patch(model, "cpu", strict=True), "paged")
    assert fused_layers(ran) == 4 * 3


def test_inputs_are_weighed_as_a_zero_centred_norm_scales_them():
    model = gated_delta.tiny()
    gain = model.model.layers[0].input_layernorm.weight.detach()
    gain[:2] = torch.tensor([-1.0, 4.0])
    found = importance.estimate(model, lambda name, rows: model.get_submodule(name).weight[rows])
    weights = found["model.layers.0.linear_attn.in_proj_qkv.weight"]
    assert (weights.argmin(), weights.argmax()) == (0, 1)
