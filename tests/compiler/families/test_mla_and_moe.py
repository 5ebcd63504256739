"""Unmodified DeepSeek V3, V3.2 and Qwen3-MoE models through the backend."""

import pytest
import torch
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

from tests.helpers.deepseek import assert_right, tiny
from tests.helpers.int8 import assert_right_in_int8
from tests.helpers.models import YARN, assert_close_in_fp32, forced_logits, prompts
from torch_pypto import FusionError, FusionWarning, explain, quantize
from torch_pypto._runtime import events

pytestmark = pytest.mark.slow

SCALED = {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}}
DENSE, MIXED = {"num_hidden_layers": 1}, {"num_hidden_layers": 1, "first_k_dense_replace": 0}
# Int8's own error is enough to tip a choice.
NO_CHOICES = {"num_experts_per_tok": 8, "topk_group": 2, "index_topk": 64}


def compiled(model, dynamic=None, **options):
    options = {"strict": True} | options
    return torch.compile(model, backend="pypto", dynamic=dynamic, options=options)


def assert_decodes_right(model, lengths, steps, cache, decode, prefill=None):
    ids, mask = prompts(*lengths)
    actual = forced_logits(model, ids, mask, steps, cache, decode, prefill)
    assert_right(actual, model, lambda plain: forced_logits(plain, ids, mask, steps))


def launches(*ops):
    return [(op, "cpu") for op in (*ops, "lm_head")]


@pytest.mark.parametrize(
    ("experts", "dtype", "cache", "dynamic"),
    [
        ("grouped_mm", torch.float32, "dynamic", True),
        ("batched_mm", torch.bfloat16, "static", None),
    ],
)
def test_qwen3_moe(experts, dtype, cache, dynamic, ran):
    model = tiny("qwen3_moe", dtype, num_hidden_layers=1)
    model.set_experts_implementation(experts)
    assert_decodes_right(model, [12, 7, 9], 3, cache, compiled(model, dynamic))
    assert ran.launches == launches("attention_front", "output_moe") * 3


def test_v3_with_no_q_rank_and_scaled_rope_in_halves(ran):
    shape = {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
    model = tiny("deepseek_v3", attention="eager", **DENSE | SCALED | shape)
    fused = compiled(model, verify=True)
    assert_decodes_right(model, [12, 7], 3, "static", fused, fused)
    assert ran.launches == launches("mla_front", "output_mlp") * 4


def test_v3_on_a_growing_cache_in_bf16(ran):
    model = tiny("deepseek_v3", torch.bfloat16, **MIXED)
    assert_decodes_right(model, [14, 9, 11], 6, "dynamic", compiled(model, True, verify=True))
    assert ran.launches == launches("mla_front", "output_moe") * 6


def test_v32_with_a_leading_dense_layer_and_contexts_on_both_sides_of_top_k(ran):
    model = tiny("deepseek_v32", attention="eager", **SCALED)
    fused = compiled(model, verify=True)
    assert_decodes_right(model, [20, 6, 10], 4, "static", fused, fused)
    assert ran.launches == launches("mla_front", "output_mlp", "mla_front", "output_moe") * 5


@pytest.mark.thorough
def test_v32_grows_past_top_k(ran):
    model = tiny("deepseek_v32", **DENSE)
    fused = compiled(model)
    assert_decodes_right(model, [12], 7, "dynamic", fused, fused)
    assert ran.launches == launches("mla_front", "output_mlp") * 8


def test_v32_in_int8(ran):
    model, (ids, mask) = tiny("deepseek_v32", **MIXED | NO_CHOICES), prompts(12, 7)
    actual = forced_logits(quantize(model), ids, mask, 3, "static", compiled(model))
    assert ran.launches[-9:] == launches("mla_front", "output_moe") * 3
    assert_right_in_int8(actual, model, lambda plain: forced_logits(plain, ids, mask, 3))


def test_int8_experts_that_do_not_fuse_are_right(ran):
    model, (ids, mask), seen = tiny("qwen3_moe", **DENSE | NO_CHOICES), prompts(12, 7), []
    experts = quantize(model).model.layers[0].mlp.experts
    experts.register_forward_hook(lambda *call: seen.append(call[2]))
    with pytest.warns(FusionWarning, match="experts is also used outside output_moe"):
        actual = forced_logits(model, ids, mask, 1, "static", compiled(model, strict=False))
    assert ("attention_front", "cpu") in ran.launches
    assert_right_in_int8(actual, model, lambda plain: forced_logits(plain, ids, mask, 1))


def _smallest(scores, budget):
    best, where = scores.topk(budget, largest=False)
    return where.masked_fill(best == -torch.inf, -1)


def _negative_scale(model, monkeypatch):
    model.model.layers[0].self_attn.indexer.softmax_scale *= -1


def _replacing(name, by):
    def change(model, monkeypatch):
        original = getattr(v32, name)
        monkeypatch.setattr(v32, name, lambda *args, **kwargs: by(original, *args, **kwargs))

    return change


NEARLY = {
    "relu of negated scores": (_negative_scale, "weighted sum of relu"),
    "the worst tokens": (
        _replacing("select_topk_indices", lambda _, *args: _smallest(*args)),
        "not a top-k",
    ),
    "the indexer turns back": (
        _replacing("apply_rotary_pos_emb", lambda f, q, k, c, s, **kw: f(q, k, s, c, **kw)),
        "indexer's RoPE is not attention's",
    ),
    "only queries turn": (
        _replacing("apply_rotary_pos_emb_interleave", lambda f, q, k, *t: (f(q, k, *t)[0], k)),
        "the keys do not come from RoPE",
    ),
}


@pytest.mark.parametrize(("change", "cause"), NEARLY.values(), ids=NEARLY)
def test_a_near_miss_keeps_latent_attention_and_eagers_result(change, cause, monkeypatch, ran):
    model = tiny("deepseek_v32", **DENSE)
    change(model, monkeypatch)
    with pytest.warns(FusionWarning, match=cause):
        assert_decodes_right(model, [18, 16], 1, "dynamic", compiled(model, strict=False))
    assert ran.launches[-3:] == launches("latent_attention", "output_mlp")


@pytest.mark.thorough
def test_explain_with_no_cache():
    model, (ids, _) = tiny("deepseek_v32", **DENSE), prompts(12)
    report = explain(model, ids, use_cache=False)
    assert [tuple(each) for each in report.fused] == [
        (*launch, 1) for launch in launches("mla_front", "output_mlp")
    ]
    assert not report.refusals


@pytest.mark.thorough
def test_packed_sequences_do_not_see_each_other():
    model, (ids, _) = tiny("deepseek_v32", **DENSE), prompts(23)
    inputs = {
        "position_ids": torch.cat([torch.arange(12), torch.arange(11)])[None],
        "cu_seq_lens_q": torch.tensor([0, 12, 23], dtype=torch.int32),
        "use_cache": False,
    }
    with pytest.warns(FusionWarning, match="indexer's cache is not as long"):
        actual = compiled(model, strict=False)(ids, **inputs).logits
    assert_close_in_fp32(actual, model(ids, **inputs).logits)


def test_verify_passes_over_near_ties_and_not_over_a_wrong_op():
    model, (ids, _) = tiny("qwen3_moe", torch.bfloat16, **DENSE), prompts(100, 100)

    def off(launch, run):
        return run() * (1.5 if launch.contract.name == "output_moe" else 1)

    fused = compiled(model, verify=True)
    with events.intercept(off), pytest.raises(FusionError, match="output_moe"):
        fused(ids)
    fused(ids)
