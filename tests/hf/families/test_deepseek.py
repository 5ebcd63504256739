"""DeepSeek and Qwen3-MoE through `patch`."""

import copy

import pytest
import torch

from tests.helpers.deepseek import HEAVY, SLIDING, SPARSE, assert_right, tiny
from tests.helpers.models import YARN, assert_close_in_fp32, forced_logits, prompts
from torch_pypto import FusionWarning, PagedCache, patch

EXECUTOR = "cpu"
_LATENT = ["mla_front", "output_mlp", "mla_front", "output_moe", "lm_head"]
STEPS = {
    "qwen3_moe": ["attention_front", "output_moe"] * 2 + ["lm_head"],
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": ["hyper_attention", "hyper_moe"] * 3 + ["hyper_head", "lm_head"],
}
_SCALED = {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}}
VARIANTS = {
    **{family: (family, {}) for family in STEPS},
    "moe_unnormalised": ("qwen3_moe", {"norm_topk_prob": False}),
    "v3_no_q_rank_halves": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "v3_yarn_biases": ("deepseek_v3", _SCALED | {"attention_bias": True, "n_shared_experts": 2}),
    "v32_below_top_k": ("deepseek_v32", _SCALED | {"index_topk": 2048}),
}

each_family = pytest.mark.parametrize("family", STEPS)


def fused(plain):
    return patch(copy.deepcopy(plain), EXECUTOR, strict=True)


def launches(family, steps):
    return [(op, EXECUTOR) for op in STEPS[family]] * steps


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_of_a_ragged_batch_across_pages(variant, ran):
    family, overrides = VARIANTS[variant]
    plain, (ids, mask) = tiny(family, **overrides), prompts(40, 19, 33)
    actual = forced_logits(fused(plain), ids, mask, 18, "paged")
    assert ran.launches == launches(family, 19)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 18))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_on_transformers_own_caches(family, cache, ran):
    plain, (ids, mask) = tiny(family), prompts(12, 7)
    actual = forced_logits(fused(plain), ids, mask, 3, cache)
    assert ran.launches == launches(family, 4)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 3))


def _one_v4_layer(kind, experts="moe"):
    return {"num_hidden_layers": 1, "layer_types": [kind], "mlp_layer_types": [experts]}


_ONE = {"num_hidden_layers": 1, "first_k_dense_replace": 0}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {"num_hidden_layers": 1}),
        ("deepseek_v3", {}),
        ("deepseek_v32", _ONE),
        ("deepseek_v4", _one_v4_layer(SLIDING, "hash_moe")),
        ("deepseek_v4", _one_v4_layer(SPARSE)),
        ("deepseek_v4", _one_v4_layer(HEAVY)),
    ],
)
def test_logits_in_16_bits(family, overrides, dtype, ran):
    plain, (ids, mask) = tiny(family, dtype, **overrides), prompts(36, 25, 30)
    actual = forced_logits(fused(plain), ids, mask, 16, "paged")
    assert {executor for _, executor in ran.launches} == {EXECUTOR}
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 16))


@pytest.mark.slow
def test_v4_at_its_real_rates_across_the_wrap_of_the_window(ran):
    real = {"sliding_window": 128, "compress_rates": {SPARSE: 4, HEAVY: 128}, "index_topk": 16}
    plain, (ids, mask) = tiny("deepseek_v4", hc_sinkhorn_iters=20, **real), prompts(390, 262, 135)
    actual = forced_logits(fused(plain), ids, mask, 12, PagedCache())
    prefill = launches("deepseek_v4", 1)[:-1]  # it has too many rows for the fused LM head
    assert ran.launches == prefill + launches("deepseek_v4", 12)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 12))


@pytest.mark.slow
def test_v4_decodes_round_its_ring_in_memory_that_does_not_grow():
    plain, (ids, mask), cache = tiny("deepseek_v4"), prompts(150), PagedCache()
    actual = forced_logits(fused(plain), ids, mask, 140, cache)
    assert {ring.shape[1] for held in cache._sequences.rings.values() for ring in held} == {128}
    assert_close_in_fp32(actual[:, 0], plain(ids).logits[0, 9:])


@each_family
def test_a_second_turn_that_is_long_continues_the_cache(family, ran):
    plain, (ids, _) = tiny(family), prompts(200)
    model, cache = fused(plain), PagedCache(page_size=16)
    parts = [model(part, cache=cache).logits for part in ids.split([70, 1, 90, 38, 1], 1)]
    assert ran.launches == launches(family, 5)
    assert_close_in_fp32(torch.cat(parts, 1), plain(ids).logits)


@each_family
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=lambda o: [*o, ""][0]
)
def test_generate(family, options, ran):
    plain, (ids, mask) = tiny(family), prompts(11, 6)
    if "prompt_lookup_num_tokens" in options:
        ids, mask = ids[:1].repeat(1, 2), mask[:1].repeat(1, 2)
    common = {"attention_mask": mask, "max_new_tokens": 10, "do_sample": False}
    actual = fused(plain).generate(ids, **common, **options)
    assert ran.launches[-len(STEPS[family]) :] == launches(family, 1)
    assert torch.equal(actual, plain.generate(ids, **common, num_beams=options.get("num_beams", 1)))


@each_family
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_call_that_brings_no_cache(family, use_cache, ran):
    plain, (ids, mask) = tiny(family), prompts(14, 9)
    out = fused(plain)(ids, attention_mask=mask, use_cache=use_cache)
    assert ran.launches == launches(family, 1)
    assert (out.cache is not None) == use_cache
    assert_close_in_fp32(out.logits[:, -9:], plain(ids, attention_mask=mask).logits[:, -9:])


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_dynamic_cache_gets_eagers_result_and_a_reason(family):
    plain, (ids, mask) = tiny(family), prompts(12)
    with pytest.warns(FusionWarning, match="only on a PagedCache"):
        actual = forced_logits(patch(copy.deepcopy(plain), EXECUTOR), ids, mask, 2)
    assert_close_in_fp32(actual, forced_logits(plain, ids, mask, 2))


@each_family
def test_a_hook_on_the_experts_is_called(family):
    plain, (ids, mask), seen = tiny(family), prompts(6), []
    model, options = patch(copy.deepcopy(plain), EXECUTOR), {"max_new_tokens": 3}
    model.model.layers[1].mlp.experts.register_forward_hook(lambda *_: seen.append(1))
    with pytest.warns(FusionWarning, match="experts has a hook"):
        actual = model.generate(ids, attention_mask=mask, **options)
    assert len(seen) == 3
    assert torch.equal(actual, plain.generate(ids, attention_mask=mask, **options))


def test_router_logits_are_returned_when_asked_for():
    plain, (ids, _) = tiny("qwen3_moe"), prompts(6)
    with pytest.warns(FusionWarning, match="output_router_logits"):
        out = patch(copy.deepcopy(plain), EXECUTOR)(ids, output_router_logits=True)
    assert len(out.router_logits) == 2


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_paged_cache_serves_unfused_layers_once_the_model_is_patched(family):
    plain, (ids, mask) = tiny(family), prompts(9, 6)
    with pytest.raises(ValueError, match="patch the model, or use a DynamicCache"):
        plain(ids, cache=PagedCache())
    model = patch(copy.deepcopy(plain), EXECUTOR)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with pytest.warns(FusionWarning, match="has a hook"):
        actual = forced_logits(model, ids, mask, 2, "paged")
    assert_close_in_fp32(actual, forced_logits(plain, ids, mask, 2))


def test_v4_crops_within_its_ring_and_says_how_far_it_can():
    plain, (ids, _), cache = tiny("deepseek_v4"), prompts(150), PagedCache()
    model = fused(plain)
    model(ids, cache=cache)
    with pytest.raises(ValueError, match="cropped to 86 tokens or to none, and not to 85"):
        cache.crop(-65)
    cache.crop(-64)
    other = torch.cat([ids[:, :86], ids[:, :9]], 1)
    assert_close_in_fp32(model(other[:, 86:], cache=cache).logits, plain(other).logits[:, 86:])


@pytest.mark.parametrize("interrupted", [3, 80])
def test_v4_is_as_it_was_after_an_interrupted_step(interrupted):
    plain, (ids, _), cache = tiny("deepseek_v4"), prompts(140), PagedCache()
    model = fused(plain)
    model(ids[:, :135], cache=cache)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(ids[:, :interrupted], cache=cache)
    assert_close_in_fp32(model(ids[:, 135:], cache=cache).logits, plain(ids).logits[:, 135:])


def test_v4_needs_pages_of_whole_groups():
    with pytest.raises(ValueError, match=r"page_size is 6, .* groups of 4"):
        fused(tiny("deepseek_v4"))(prompts(5)[0], cache=PagedCache(page_size=6))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_a_patched_model_compiles_whole_and_once(family, ran):
    plain, (ids, mask) = tiny(family), prompts(20, 13)
    model = fused(plain)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    forced_logits(model, ids, mask, 1, "paged", decode=compiled)
    ran.launches.clear()
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = forced_logits(model, ids, mask, 9, "paged", decode=compiled)
    assert ran.launches == launches(family, 10)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 9))
