"""Mistral, Qwen2-MoE, DeepSeek V2 and GLM through `patch`."""

import copy

import pytest
import torch

import torch_pypto
from tests.helpers import checkpoints, published
from tests.helpers.deepseek import LOOK_ALIKES, assert_right, tiny
from tests.helpers.models import YARN, assert_close_in_fp32, forced_logits, prompts
from tests.helpers.twins import fused_layers, generated, generated_logits, watched
from torch_pypto import FusionError, PagedCache, patch
from torch_pypto._executors.ascend.pypto import package

_GQA = ["attention_front", "output_moe"]
_LATENT = ["mla_front", "output_mlp", "mla_front", "output_moe"]
STEPS = {
    "mistral": ["decode_layer"] * 2,
    "qwen2_moe": _GQA * 2,
    "glm4_moe": ["decode_layer", *_GQA],
    "deepseek_v2": _LATENT,
    "glm4_moe_lite": _LATENT,
    "glm_moe_dsa": ["lightning_indexer", *_LATENT],
}
_LITE = {
    "q_lora_rank": None,
    "topk_method": "greedy",
    "n_group": None,
    "topk_group": None,
    "n_shared_experts": 2,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.707, "mscale_all_dim": 0.5},
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}
VARIANTS = {
    **{family: (family, {}) for family in STEPS},
    "mistral_no_window": ("mistral", {"sliding_window": None}),
    "qwen2_moe_window": ("qwen2_moe", _WINDOW | {"norm_topk_prob": True}),
    "glm4_moe_no_norms": ("glm4_moe", {"use_qk_norm": False}),
    "v2_lite": ("deepseek_v2", _LITE),
}
ANY_CACHE = [family for family in STEPS if family != "glm_moe_dsa"]
each_family = pytest.mark.parametrize("family", LOOK_ALIKES)


def fused(plain, executor="cpu"):
    return patch(copy.deepcopy(plain), executor, strict=True)


def launches(family, steps, executor="cpu"):
    """Of a prefill and so many decode steps."""
    step = [*STEPS[family], "lm_head"]
    prefill = [op.replace("decode", "prefill") for op in step]
    return [(op, executor) for op in prefill + step * steps]


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_of_a_ragged_batch_across_pages(variant, ran):
    family, overrides = VARIANTS[variant]
    plain, (ids, mask) = tiny(family, **overrides), prompts(20, 9, 17)
    actual = forced_logits(fused(plain), ids, mask, 6, "paged")
    assert ran.launches == launches(family, 6)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 6))


@pytest.mark.parametrize("family", ANY_CACHE)
def test_fused_and_plain_steps_share_one_of_transformers_caches(family, ran):
    plain, (ids, mask) = tiny(family), prompts(12, 7)
    model, expected = fused(plain), forced_logits(plain, ids, mask, 2)
    assert_close_in_fp32(forced_logits(plain, ids, mask, 2, prefill=model), expected)
    for layer in model.model.layers:  # which makes each a step of its own
        layer.register_forward_hook(lambda *_: None)
    assert_close_in_fp32(forced_logits(plain, ids, mask, 2, decode=model), expected)
    assert ran.launches == launches(family, 2)


@each_family
def test_generate_on_a_checkpoint_in_fp8(family, tmp_path, ran):
    oracle = checkpoints.write(tiny(family), tmp_path, checkpoints.WRITERS["fp8"])
    model, (ids, mask) = torch_pypto.from_pretrained(tmp_path, strict=True), prompts(12, 7)
    out = generated(model, ids, mask)
    assert type(out.cache) is PagedCache
    assert ran.launches == launches(family, 2)
    assert_close_in_fp32(torch.stack(out.logits), generated_logits(oracle, ids, mask))


@pytest.mark.parametrize("family", ["deepseek_v2", "glm_moe_dsa"])
def test_a_patched_model_compiles_whole(family, ran):
    plain, (ids, mask) = tiny(family), prompts(12, 7)
    model = fused(plain)
    step = torch.compile(model, backend="eager", fullgraph=True)
    actual = forced_logits(model, ids, mask, 1, "paged", decode=step)
    assert ran.launches == launches(family, 1)
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 1))


def test_a_way_to_choose_experts_that_is_not_known_is_declined():
    model = fused(tiny("deepseek_v2", topk_method="noaux_tc"))
    with pytest.raises(FusionError, match=r"topk_method .* is noaux_tc"):
        model(prompts(3)[0])


@pytest.mark.parametrize("writer", [None, "fp8"])
def test_a_miniature_of_glm_5_2(writer, tmp_path, ran):
    oracle = published.write("glm_moe_dsa", tmp_path, checkpoints.WRITERS.get(writer))
    model = torch_pypto.from_pretrained(tmp_path, strict=True, dtype=torch.float32)
    actual = generated_logits(model, *prompts(20, 11))
    assert fused_layers(ran) == 3 * 5
    assert ran.launches.count(("lightning_indexer", "cpu")) == 3 * 3
    assert_close_in_fp32(actual, generated_logits(oracle, *prompts(20, 11)))


@pytest.mark.parametrize(("tokens", "states"), [(300, False), (20, True)])
def test_a_choice_reaches_layers_that_are_called_apart(tokens, states, ran):
    plain, (ids, _) = published.tiny("glm_moe_dsa"), prompts(tokens)
    actual = fused(plain)(ids, output_hidden_states=states, logits_to_keep=4).logits
    assert fused_layers(ran) == 5
    assert_close_in_fp32(actual, plain(ids, logits_to_keep=4).logits)


def test_a_hook_is_given_the_choice_as_eager_numbers_it(ran):
    plain, (ids, mask), seen = tiny("glm_moe_dsa"), prompts(14, 6), []
    for model in (fused(plain), plain):
        model.model.layers[1].register_forward_hook(lambda _, __, out: seen.append(out[1]))
        model(ids, attention_mask=mask)
    assert fused_layers(ran) == 2
    assert seen[0].dtype == seen[1].dtype
    assert torch.equal(*(each.sort().values for each in seen))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_changes_the_choice_is_obeyed(in_place):
    def drop_the_first_token(module, args, out):
        fill = out[1].masked_fill_ if in_place else out[1].masked_fill
        return out[0], fill((out[1] == 0) & (torch.arange(out[1].shape[1]) > 0)[:, None], -1)

    plain, (ids, _) = tiny("glm_moe_dsa"), prompts(7)
    plain.model.layers[0].register_forward_hook(drop_the_first_token)
    with watched() as record:
        actual = patch(copy.deepcopy(plain))(ids).logits
    assert fused_layers(record) == 1
    assert_close_in_fp32(actual, plain(ids).logits)


def test_the_plain_model_continues_a_cache_with_shared_choices(ran):
    plain, (ids, mask) = tiny("glm_moe_dsa"), prompts(16, 12)
    actual = forced_logits(plain, ids, mask, 2, "paged", prefill=fused(plain))
    assert ran.launches == launches("glm_moe_dsa", 0)
    assert_close_in_fp32(actual, forced_logits(plain, ids, mask, 2))


def test_a_cache_with_shared_choices_is_saved_and_loaded(tmp_path, ran):
    plain, (ids, _), cache = tiny("glm_moe_dsa"), prompts(14), PagedCache()
    model = fused(plain)
    model(ids[:, :-1], cache=cache)
    cache.save(tmp_path / "cache")
    actual = model(ids[:, -1:], cache=PagedCache.load(tmp_path / "cache")).logits
    assert ran.launches == launches("glm_moe_dsa", 1)
    assert_close_in_fp32(actual, plain(ids).logits[:, -1:])


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")
@each_family
def test_logits_on_the_pypto_kernels(family, ran):
    """Only the last layer leaves anything out, since a tie in another would reach later tokens."""
    shape = {"qwen2_moe": {"mlp_only_layers": [0]}, "glm_moe_dsa": {"index_topk": 16}}
    plain = tiny(family, torch.bfloat16, **shape.get(family, {}))
    ids, mask = prompts(15, 7, 11)
    actual = forced_logits(fused(plain, "sim"), ids, mask, 2, "paged")
    assert {executor for _, executor in ran.launches} == {"sim"}
    assert_right(actual, plain, lambda model: forced_logits(model, ids, mask, 2))
