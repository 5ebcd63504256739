"""What `save_pretrained` writes for int8. Later versions open it, so it is spelled out."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.helpers.deepseek import tiny
from tests.helpers.int8 import is_same_state
from torch_pypto import from_pretrained, quantize

INTEGERS = {"num_bits": 8, "type": "int", "symmetric": True, "group_size": None}
QUANTIZATION_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear", "re:.*lm_head"],
            "format": None,
            "weights": INTEGERS | {"strategy": "channel", "dynamic": False},
            "input_activations": INTEGERS | {"strategy": "token", "dynamic": True},
            "output_activations": None,
        }
    },
    "ignore": ["model.layers.0.mlp.gate"],
    "kv_cache_scheme": None,
    "global_compression_ratio": None,
    "moe_sparsity_config": None,
    "sparsity_config": {},
    "transform_config": {},
    "version": "0.21.0",
}


def stored(plain):
    """Each expert's projections lie apart, and every matrix but two is codes and a scale."""
    matrices = dict(plain.state_dict())
    experts = "model.layers.0.mlp.experts"
    pairs = zip(*(matrices.pop(f"{experts}.{x}_proj") for x in ("gate_up", "down")), strict=True)
    for i, (gate_up, down) in enumerate(pairs):
        for name, matrix in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            matrices[f"{experts}.{i}.{name}_proj.weight"] = matrix
    tensors = {name: tensor.clone() for name, tensor in matrices.items()}
    for name, matrix in matrices.items():
        if name.endswith(("_proj.weight", "lm_head.weight")):
            scale = (matrix.float().abs().amax(1, keepdim=True) / 127).to(matrix.dtype).float()
            tensors[name] = (matrix / scale).round().clamp(-127, 127).to(torch.int8)
            tensors[f"{name}_scale"] = scale
    return tensors


def test_a_checkpoint_is_written_and_read_in_this_format(tmp_path):
    model = tiny("qwen3_moe", torch.bfloat16, num_hidden_layers=1)
    tensors, config = stored(model), model.config.to_dict()
    quantize(model, lm_head=True).save_pretrained(tmp_path / "new")
    written = load_file(tmp_path / "new/model.safetensors")
    torch.testing.assert_close(written, tensors, rtol=0, atol=0)
    described = json.loads((tmp_path / "new/config.json").read_text())["quantization_config"]
    assert described | {"version": None} == QUANTIZATION_CONFIG | {"version": None}

    config |= {"quantization_config": QUANTIZATION_CONFIG, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert is_same_state(from_pretrained(tmp_path), model)
