"""Qwen3.5 and Qwen3-Next through `patch`, and their states in a PagedCache."""

import copy
import functools

import pytest
import torch
import transformers

from tests.helpers import deepseek, gated_delta, models
from tests.helpers.models import assert_close_in_fp32, forced_logits, prompts
from tests.helpers.twins import fused_layers, generated, twins, watched
from torch_pypto import FusionError, PagedCache, patch

DENSE = "qwen3_5_text"
IDS, MASK = prompts(70, 9)
_MIXED = ["delta_front", "output_moe", "attention_front", "output_moe", "delta_front", "output_moe"]


@functools.cache
def pair(seed=0):
    model, plain = twins(DENSE, seed=seed)
    return patch(model, strict=True), plain


def slots(cache):
    return len(cache._pool.layers[0][1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", gated_delta.SHAPES)
def test_whole_layers_fuse(family, dtype, ran):
    plain = gated_delta.tiny(family, dtype)

    def run(model, cache="dynamic"):
        return forced_logits(model, IDS, MASK, 6, cache)

    actual = run(patch(copy.deepcopy(plain), strict=True), "paged")
    (models if family == DENSE else deepseek).assert_right(actual, plain, run)
    layers = ["delta_layer", "decode_layer", "delta_layer"] if family == DENSE else _MIXED
    assert ran.launches[-len(layers) - 1 :] == [(op, "cpu") for op in (*layers, "lm_head")]
    assert fused_layers(ran) == 3 * 7


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 2},
        {"num_beams": 3},
        {"prefill_chunk_size": 23},
        {"cache_implementation": "static"},
        {"use_cache": False},
    ],
    ids=str,
)
def test_generate_gives_the_plain_models_result(options, ran):
    outputs = []
    for model in pair():
        torch.manual_seed(0)
        outputs.append(generated(model, IDS, MASK, max_new_tokens=6, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    assert_close_in_fp32(*(torch.stack(out.logits) for out in outputs))
    assert fused_layers(ran) >= 3 * 6


@pytest.mark.parametrize("drafter", ["lookup", "itself", "another"])
def test_drafts_are_taken_back(drafter, ran):
    (model, plain), ids = pair(), prompts(6)[0].repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 4}
    if drafter != "lookup":
        assistant = copy.deepcopy(pair(int(drafter == "another"))[0])
        assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
        options = {"assistant_model": assistant}
    out = generated(model, ids, max_new_tokens=12, **options)
    expected = generated(plain, ids, max_new_tokens=12)
    assert torch.equal(out.sequences, expected.sequences)
    assert_close_in_fp32(torch.stack(out.logits), torch.stack(expected.logits))
    assert isinstance(out.cache, PagedCache) and out.cache.is_paged
    assert ran.launches.count(("prefill_layer", "cpu")) > 1 and not ran.refusals


@pytest.mark.parametrize("read", [False, True], ids=["on slots", "after a layer ran unfused"])
def test_a_recorded_past_can_be_cropped_once(read):
    (model, plain), (ids, _), cache = twins(DENSE), prompts(14, 14), PagedCache()
    model(ids[:, :5], cache=cache)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    model(ids[:, 5:11], cache=cache)
    hook = model.model.layers[2].mlp.register_forward_hook(lambda *_: None)
    with watched(), hook:
        if not read:
            hook.remove()
        model(ids[:, 11:12], cache=cache)
    cache.crop(-4)
    with watched() as record:
        assert_close_in_fp32(model(ids[:, 8:], cache=cache).logits, plain(ids).logits[:, 8:])
    assert fused_layers(record) == 3


def test_a_state_that_was_not_kept_cannot_be_cropped_to():
    (model, plain), (ids, _), cache = pair(), prompts(9), PagedCache()
    model(ids[:, :7], cache=cache)
    model(ids[:, 7:8], cache=cache)
    with pytest.raises(ValueError, match="cropped to 8 tokens or to none, and not to 7"):
        cache.crop(-1)
    assert_close_in_fp32(model(ids[:, 8:], cache=cache).logits, plain(ids).logits[:, 8:])
    cache.crop(-9)
    assert_close_in_fp32(model(ids, cache=cache).logits, plain(ids).logits)


def test_more_drafts_than_the_ops_keep_states_for_are_declined():
    cache = PagedCache()
    cache.activate_past_recording(recurrent_states_to_keep=64)
    with pytest.raises(FusionError, match="63 tokens at most"):
        pair()[0](IDS, cache=cache)


def test_a_sequence_takes_two_slots_and_a_copy_none():
    (model, _), (ids, _), cache = pair(), prompts(20, 20), PagedCache()
    model(ids[:, :8], cache=cache)
    assert slots(cache) == 2
    copies = [copy.deepcopy(cache) for _ in range(5)]
    assert slots(cache) == 2
    copies.clear()
    for column in range(8, 20):
        model(ids[:, column, None], cache=cache)
    assert slots(cache) == 4


@pytest.mark.parametrize("is_fused", [True, False])
def test_an_interrupted_step_leaves_the_states(is_fused):
    (model, plain), (ids, _), cache = twins(DENSE), prompts(9), PagedCache()

    def interrupt(*_):
        raise KeyboardInterrupt

    last = model.model.layers[2]
    with watched():
        with (last if is_fused else last.mlp).register_forward_hook(lambda *_: None):
            model(ids[:, :8], cache=cache)
        hook = (last if is_fused else last.mlp).register_forward_hook(interrupt)
        with hook, pytest.raises(KeyboardInterrupt):
            model(ids[:, :1], cache=cache)
    assert cache.get_seq_length() == 8
    assert_close_in_fp32(model(ids[:, 8:], cache=cache).logits, plain(ids).logits[:, 8:])


def test_a_convolution_whose_data_is_replaced_between_steps(ran):
    (ids, _), logits = prompts(6), []
    for model in twins(DENSE):
        cache = transformers.DynamicCache(config=model.config)
        model(ids[:, :5], cache=cache)
        kernel = model.model.layers[0].linear_attn.conv1d.weight
        kernel.data = kernel.data.flip(2)
        logits.append(model(ids[:, 5:], cache=cache).logits)
    assert_close_in_fp32(*logits)
    assert fused_layers(ran) == 6


def test_multimodal_positions(ran):
    positions = torch.randint(0, 50, (3, *IDS.shape), generator=torch.Generator().manual_seed(0))
    assert_close_in_fp32(*(each(IDS, MASK, positions).logits for each in pair()))
    assert fused_layers(ran) == 3


@pytest.mark.parametrize("name", ["seq_idx", "cu_seq_lens_q"])
def test_packed_sequences_are_left_to_transformers(name):
    with watched(), pytest.raises(ValueError, match="packed sequences"):
        twins(DENSE)[0](IDS, **{name: torch.zeros_like(IDS)})


def test_the_plain_model_cannot_begin_a_paged_cache():
    with pytest.raises(ValueError, match="recurrent states from `patch`"):
        pair()[1](IDS, cache=PagedCache())


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["paged", "static"])
def test_a_patched_model_compiles_whole(cache, ran):
    model, plain = pair()
    decode = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual = forced_logits(model, IDS, MASK, 2, cache, decode)
    assert_close_in_fp32(actual, forced_logits(plain, IDS, MASK, 2))
    assert fused_layers(ran) == 9
