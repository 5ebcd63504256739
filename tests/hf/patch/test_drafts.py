"""`generate(use_mtp=True)`, on checkpoints whose third layer is a draft layer."""

import pytest
import torch
import transformers

import torch_pypto
from tests.helpers import checkpoints, deepseek
from tests.helpers.models import assert_close_in_fp32, prompts
from tests.helpers.twins import fused_layers

OPTIONS = {"max_new_tokens": 5, "do_sample": False}


def with_a_draft_layer(family, monkeypatch):
    model = deepseek.tiny(family, num_hidden_layers=3, first_k_dense_replace=1)
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2\."])
    layer, width = model.model.layers[2], model.config.hidden_size
    layer.shared_head, layer.eh_proj = torch.nn.Module(), torch.nn.Linear(2 * width, width, False)
    for owner, name in ((layer, "enorm"), (layer, "hnorm"), (layer.shared_head, "norm")):
        setattr(owner, name, norm := type(model.model.norm)(width))
        norm.weight.data += 0.2 * torch.randn(width)
    model.config.num_hidden_layers = 2
    return model


def drafts_and_tokens(model):
    """The logits of each call of the head, which the draft layer shares, and the result."""
    logits = []
    with model.lm_head.register_forward_hook(lambda module, args, out: logits.append(out[0])):
        tokens = model.generate(prompts(7)[0], use_mtp=True, **OPTIONS)
    return logits, tokens


@pytest.mark.parametrize(
    ("family", "scheme"), [("deepseek_v3", None), ("glm4_moe", None), ("deepseek_v3", "fp8")]
)
def test_the_draft_layer_fuses(family, scheme, tmp_path, monkeypatch, ran):
    oracle = with_a_draft_layer(family, monkeypatch)
    if scheme:
        writer, config = checkpoints.WRITERS[scheme], oracle.config.to_dict() | {"dtype": "float32"}
        config["num_nextn_predict_layers"] = config.pop("num_mtp_layers", 1)
        oracle = checkpoints.write(oracle, tmp_path / "codes", writer, config=config)
    oracle.config.save_pretrained(tmp_path)
    checkpoints.save(checkpoints.apart(oracle), tmp_path)
    model = torch_pypto.from_pretrained(tmp_path / "codes" if scheme else tmp_path, strict=True)
    logits, tokens = drafts_and_tokens(model)
    steps = (len(logits) + 1) // 2
    assert fused_layers(ran) == 2 * steps + steps - 1 > 3
    expected = drafts_and_tokens(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert_close_in_fp32(torch.cat(logits), torch.cat(expected[0]))
    assert torch.equal(tokens, expected[1])


def test_a_quantised_checkpoint_without_one(tmp_path):
    checkpoints.write(deepseek.tiny("deepseek_v3"), tmp_path, checkpoints.WRITERS["fp8"])
    with pytest.raises(ValueError, match="has no draft layer"):
        torch_pypto.from_pretrained(tmp_path).generate(prompts(7)[0], use_mtp=True, **OPTIONS)
