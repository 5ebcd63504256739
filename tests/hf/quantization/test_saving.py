"""`save_pretrained` for each format, and for a mix."""

import os

import pytest
import torch
import transformers

from tests.helpers import deepseek
from tests.helpers.models import prompts, tiny
from tests.helpers.values import assert_same_values, values
from torch_pypto import from_pretrained
from torch_pypto._hf.quantization.modules import quantized_twin
from torch_pypto._hf.quantization.saving import save_as_quantized_from_now_on
from torch_pypto._ops.weights import FP4, FP8, INT4, INT8, UINT4, UINT8


def holding(model, **encoders):
    """Each encodes the modules whose names end in its own."""
    for name, module in model.named_modules():
        if encode := encoders.get(name.rpartition(".")[2]):
            quantized_twin(module).convert(module, encode)
    save_as_quantized_from_now_on(model)
    return model


def with_zeros(form, zero):
    def encode(matrix):
        weight = form.encode(matrix)
        weight.scale[..., 1] = zero
        return weight

    return encode


def reversed_inputs(matrix):
    return INT4.encode(matrix)._replace(order=torch.arange(matrix.shape[-1]).flip(0).int())


def test_a_mix_of_formats_is_read_back_here_and_by_transformers(tmp_path):
    model = holding(
        tiny(intermediate_size=160, vocab_size=163),
        q_proj=INT8.encode,
        k_proj=FP8.encode,
        v_proj=lambda matrix: FP8.encode(matrix, matrix.shape[1]),
        o_proj=UINT8.encode,
        gate_proj=with_zeros(UINT8, 128),
        up_proj=lambda matrix: INT4.encode(matrix, matrix.shape[1]),
        lm_head=UINT4.encode,
    )
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same_values(from_pretrained(tmp_path), model)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs(prompts(4)[0])  # which decompresses the weights
    for name, value in values(model).items():
        assert torch.equal(theirs.state_dict()[name], value), name


@pytest.mark.parametrize("form", [FP8, UINT4], ids=str)
def test_experts_are_saved_without_a_copy(form, tmp_path, monkeypatch):
    model = holding(deepseek.tiny("qwen3_moe"), experts=form.encode, q_proj=INT8.encode)
    save, places = transformers.modeling_utils.safe_save_file, set()

    def watched(tensors, *args, **kwargs):
        places.update(tensor.data_ptr() for tensor in tensors.values())
        save(tensors, *args, **kwargs)

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", watched)
    model.save_pretrained(tmp_path)
    assert model.model.layers[0].mlp.experts.down_proj[3].data_ptr() in places
    assert_same_values(from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("encode", "reason"),
    [
        (FP4.encode, "fp4 codes"),
        (reversed_inputs, "act-order"),
        (with_zeros(UINT4, 16), "zeros that are not among its codes"),
        (with_zeros(UINT8, 127.5), "zeros that are not among its codes"),
    ],
)
def test_what_the_format_lacks_is_refused_with_a_way_out(encode, reason, tmp_path):
    model = holding(tiny(), q_proj=INT8.encode, up_proj=encode)
    with pytest.raises(ValueError, match=f"up_proj has {reason}, .* `torch-pypto quantize`"):
        model.save_pretrained(tmp_path / "out")
    assert not os.listdir(tmp_path)
