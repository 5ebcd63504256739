"""Models with PEFT's adapters through `patch`."""

import copy
import pickle
from contextlib import nullcontext

import peft
import pytest
import torch

from tests.helpers.adapters import linear_layers, with_lora
from tests.helpers.coded import coded
from tests.helpers.int8 import is_same_state, tiny_int8
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts, rms, step
from tests.helpers.twins import FAMILIES, caches, fused_layers, generated_logits, tiny, watched
from torch_pypto import FusionError, FusionWarning, PagedCache, from_pretrained, patch
from torch_pypto._ops.weights import FP8, INT4, UINT4

IDS, MASK = prompts(9, 5, 7)
REQUEST = step(op="prefill_layer") + step() * 2


def twins(plain, **settings):
    return patch(copy.deepcopy(plain), **{"strict": True} | settings), plain


def logits(model, cache="dynamic"):
    return forced_logits(model, IDS, MASK, 2, cache)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_linear_layer_of_every_family(family, ran):
    base = tiny(family)
    unadapted = generated_logits(base, IDS, MASK)[0]
    model, plain = twins(with_lora(base, target_modules=linear_layers(base)))
    expected = generated_logits(plain, IDS, MASK)
    assert_close_in_fp32(generated_logits(model, IDS, MASK), expected)
    assert fused_layers(ran) == 3 * base.config.num_hidden_layers
    assert rms(expected[0] - unadapted) > 0.1 * rms(unadapted)


def assert_no_worse(actual, plain, exact):
    assert rms(actual - exact) <= 1.5 * rms(logits(plain) - exact)


@pytest.mark.parametrize(
    ("executor", "cache", "adapter_dtype"),
    [
        ("cpu", "paged", torch.float32),
        ("cpu", "static", torch.bfloat16),
        pytest.param("sim", "paged", torch.float32, marks=[pytest.mark.slow, pytest.mark.thorough]),
    ],
)
def test_in_bf16(executor, cache, adapter_dtype, ran):
    plain = with_lora(tiny("qwen3", dtype=torch.bfloat16))
    plain = plain if adapter_dtype == torch.float32 else plain.to(adapter_dtype)
    assert {x.dtype for name, x in plain.named_parameters() if "lora" in name} == {adapter_dtype}
    actual = logits(twins(plain, executor=executor)[0], cache)
    assert ran.launches == step(executor, "prefill_layer") + step(executor) * 2
    assert_no_worse(actual, plain, logits(copy.deepcopy(plain).float()))


@pytest.mark.parametrize("form", [FP8, INT4, UINT4], ids=str)
def test_on_codes_it_matches_the_floats_that_they_stand_for(form, ran):
    plain = tiny("qwen3", intermediate_size=192)
    model = patch(with_lora(coded(plain, form)), strict=True)
    assert_close_in_fp32(logits(model, "paged"), logits(with_lora(plain)))
    assert ran.launches == REQUEST


def test_on_int8(ran):
    model, unfused = twins(with_lora(tiny_int8(lm_head=False)))
    actual = logits(pickle.loads(pickle.dumps(model)), "paged")
    assert ran.launches == REQUEST
    assert_no_worse(actual, unfused, logits(with_lora(tiny_int8(skip="*", lm_head=False))))


@pytest.mark.parametrize("bits", [None, 8])
def test_a_saved_adapter_fuses_whoever_loads_it(bits, tmp_path, ran):
    make = tiny_int8 if bits else lambda: tiny("qwen3")
    make().save_pretrained(tmp_path / "base")
    adapted = with_lora(make())
    adapted.save_pretrained(tmp_path / "adapter")
    expected = logits(patch(adapted, strict=True))
    own, wrapped = (patch(from_pretrained(tmp_path / "base"), strict=True) for _ in range(2))
    unadapted = logits(own)
    own.load_adapter(str(tmp_path / "adapter"))
    for model in (own, peft.PeftModel.from_pretrained(wrapped, tmp_path / "adapter")):
        ran.launches.clear()
        assert torch.equal(logits(model), expected)
        assert ran.launches == REQUEST
    own.disable_adapters()
    assert torch.equal(logits(own), unadapted)


def _scale(model):
    model.get_base_model().model.layers[1].mlp.up_proj.set_scale("default", 3)


def _train(model):
    model.get_base_model().model.layers[0].self_attn.o_proj.lora_B["default"].weight.mul_(-2)


# Each changes a model for the next step, or gives the context of that step.
CHANGES = [
    lambda model: None,
    lambda model: model.set_adapter("other"),
    lambda model: model.disable_adapter(),
    lambda model: model.set_adapter("default"),
    _scale,
    _train,
    lambda model: model.merge_adapter(),
    lambda model: model.unmerge_adapter(),
    lambda model: model.merge_adapter(),
    lambda model: model.disable_adapter(),
    lambda model: None,
    lambda model: model.delete_adapter("default"),
]


def test_a_change_of_adapter_takes_effect_at_the_next_step(ran):
    plain = with_lora(with_lora(tiny("qwen3")), "other", 2, r=4, target_modules=["q_proj"])
    pairs = list(zip(twins(plain), caches(plain), strict=True))
    for change, ids in zip(CHANGES, prompts(len(CHANGES))[0].split(1, 1), strict=True):
        found = []
        for model, cache in pairs:
            with change(model) or nullcontext():
                found.append(model(ids, past_key_values=cache).logits)
        assert_close_in_fp32(*found)
    assert ran.launches == step() * len(CHANGES)


def test_adapters_on_the_embedding_and_the_head_run_beside_fused_layers(ran):
    targets = ["embed_tokens", "lm_head", "q_proj"]
    model, plain = twins(with_lora(tiny("qwen3"), target_modules=targets))
    assert_close_in_fp32(logits(model, "paged"), logits(plain))
    assert ran.launches == REQUEST


def _both_active(model):
    with_lora(model, "other", 2).base_model.set_adapter(["default", "other"])
    return model.eval()


def _hooked(model):
    down = model.get_base_model().model.layers[0].mlp.down_proj
    down.lora_A["default"].register_forward_hook(lambda module, args, out: -out)
    return model


UNFUSED = {
    "a Dora adapter": lambda: with_lora(tiny("qwen3"), use_dora=True),
    "lora_B has a bias": lambda: with_lora(
        tiny("qwen2"), target_modules=["q_proj"], lora_bias=True
    ),
    "dropout in training mode": lambda: with_lora(tiny("qwen3")).train(),
    "2 active adapters": lambda: _both_active(with_lora(tiny("qwen3"))),
    "down_proj.lora_A has a hook": lambda: _hooked(with_lora(tiny("qwen3"))),
    "has PEFT's ParamWrapper": lambda: with_lora(tiny("qwen3_moe"), lora_dropout=0),
    "k_proj has PEFT's Linear": lambda: peft.get_peft_model(
        tiny("qwen3"),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
    ),
}


@pytest.mark.parametrize("why", UNFUSED)
def test_what_does_not_fuse_is_right_and_says_why(why):
    model, plain = twins(UNFUSED[why](), strict=False)
    with pytest.warns(FusionWarning, match=why):
        actual = torch.manual_seed(0) and logits(model, "paged")
    assert_close_in_fp32(actual, torch.manual_seed(0) and logits(plain))
    with pytest.raises(FusionError, match=why):
        logits(patch(model, strict=True))


def test_a_mixed_batch_is_right_and_the_next_call_fuses():
    model, plain = twins(with_lora(with_lora(tiny("qwen3")), "other", 2), strict=False)
    names = {"adapter_names": ["other", "__base__", "default"]}
    with pytest.warns(FusionWarning, match="an adapter for each sequence"):
        assert_close_in_fp32(model(IDS, **names).logits, plain(IDS, **names).logits)
    with watched() as record:
        model(IDS, past_key_values=PagedCache())
    assert record.launches == step(op="prefill_layer")


def test_pefts_code_is_skipped_only_if_it_is_pefts(monkeypatch):
    model, _ = twins(with_lora(tiny("qwen3")))
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: self.base_layer(x))
    with pytest.raises(FusionError, match=r"Linear\.forward was replaced"):
        model(IDS)


def test_dora_reads_the_values_that_codes_stand_for():
    plain = tiny("qwen3", intermediate_size=192)
    models = [with_lora(each, use_dora=True) for each in (coded(plain, INT4), plain)]
    assert_close_in_fp32(*map(logits, models))


@pytest.mark.parametrize("safely", [False, True])
def test_an_adapter_is_not_merged_into_codes(safely):
    model = with_lora(tiny_int8())
    before = logits(model)
    with pytest.raises(ValueError, match="cannot be merged into quantised"):
        model.merge_and_unload(safe_merge=safely)
    assert torch.equal(logits(model), before)


def test_a_variant_that_rewrites_the_weights_leaves_codes_alone():
    model = tiny_int8()
    with pytest.raises(ValueError, match="needs float weights"):
        with_lora(model, kasa_config={})
    assert is_same_state(model, tiny_int8())


def test_quantised_experts_take_no_adapter():
    with pytest.raises(ValueError, match="ParamWrapper cannot adapt a QuantizedExperts"):
        with_lora(coded(tiny("qwen3_moe"), INT4), lora_dropout=0)
