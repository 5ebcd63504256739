"""Masks beyond left padding, and the memory that they take."""

from unittest import mock

import pytest
import torch
import transformers

from tests.helpers import gated_delta
from tests.helpers.models import assert_close_in_fp32, prompts
from tests.helpers.twins import (
    COUNTING,
    FAMILIES,
    WINDOW,
    caches,
    fused_layers,
    generated_logits,
    tiny,
    twins,
    watched,
)
from torch_pypto import FusionWarning, PagedCache, patch
from torch_pypto._runtime import masks

IDS, RIGHT = prompts(14, 6, side="right")
WINDOWED = {"qwen3": WINDOW, "qwen2": WINDOW, "qwen3_moe": WINDOW}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_on_a_right_padded_batch(family, attention):
    attention = "eager" if family == "deepseek_v4" else attention
    models = twins(family, attention, **WINDOWED.get(family, {}))
    with watched() as record:
        assert_close_in_fp32(*(generated_logits(model, IDS, RIGHT) for model in models))
    # There a padding token gets the mean of values that pages do not hold.
    is_refused = (family, attention) == ("deepseek_v32", "eager")
    assert bool(record.refusals) == is_refused
    assert fused_layers(record) == (0 if is_refused else 3 * len(models[0].model.layers))


@pytest.mark.parametrize(
    ("family", "by"),
    [(family, "positions") for family in FAMILIES]
    + [(family, "starts") for family in FAMILIES if family not in gated_delta.SHAPES],
)
def test_packed_sequences(family, by):
    starts, packed = torch.tensor([0, 5, 14]), {"use_cache": False}
    packed["position_ids"] = torch.cat([torch.arange(5), torch.arange(9)])[None]
    if by == "starts":
        packed |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 9}
    models = twins(family)
    with watched() as record:
        assert_close_in_fp32(*(model(IDS[:1], **packed).logits for model in models))
    is_refused = family == "deepseek_v4" or (family, by) == ("deepseek_v32", "starts")
    layers = 0 if is_refused else len(models[0].model.layers)
    assert (fused_layers(record), bool(record.refusals)) == (layers, is_refused)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", *COUNTING])
def test_a_cached_token_that_is_hidden_later(family):
    models, mask, logits = twins(family), torch.ones_like(IDS), []
    mask[1, 3:6] = 0
    for model, cache in zip(models, caches(models[1]), strict=True):
        model(IDS[:, :12], cache=cache)
        with watched() as record:
            logits.append(model(IDS[:, 12:], mask, cache=cache).logits)
        if model is models[0]:
            assert fused_layers(record) == (0 if family in COUNTING else 2)
    assert_close_in_fp32(*logits)


@pytest.mark.parametrize("later", ["ones", "none", "4-D", "by layer type", "after a read"])
def test_padding_that_is_shown_later(later):
    model, plain = twins()
    ready = torch.ones(1, 1, 1, 14).bool()
    unusual = {"none": None, "4-D": ready, "by layer type": {"full_attention": ready}}
    mask = unusual.get(later, torch.ones_like(IDS))
    paged, *dynamic = (*caches(plain), caches(plain)[1])
    for each, cache in zip((model, model, plain), (paged, *dynamic), strict=True):
        each(IDS[:, :13], RIGHT[:, :13], cache=cache)
    if later == "after a read":
        paged.layers[0].keys.mul_(2)
    with pytest.raises(ValueError, match="does not store padding"):
        model(IDS[:, 13:], mask, cache=paged)
    assert paged.get_seq_length() == 13
    pairs = zip((model, plain), dynamic, strict=True)
    assert_close_in_fp32(*(each(IDS[:, 13:], mask, cache=cache).logits for each, cache in pairs))


def test_padding_that_a_loop_of_the_users_own_shows():
    decoder, cache = twins()[0].model, PagedCache()
    x = decoder(IDS, RIGHT, cache=cache).last_hidden_state[:, -1:]
    tables = decoder.rotary_emb(x, torch.tensor([[14]]))
    with pytest.raises(ValueError, match="does not store padding"):
        decoder.layers[0](x, position_embeddings=tables, cache=cache)


def test_padding_that_a_hook_shows_in_generate(ran):
    def show(module, args, kwargs):
        if kwargs["input_ids"].shape[1] == 1:
            kwargs["attention_mask"].fill_(1)

    models = twins()
    for model in models:
        model.register_forward_pre_hook(show, with_kwargs=True)
    assert_close_in_fp32(*(generated_logits(model, IDS, RIGHT) for model in models))
    assert fused_layers(ran) == 6


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("through", ["patch", "backend"])
def test_an_additive_mask_that_scores_make_up_for(through, in_blocks, ran):
    """It is not causal either, so that blocks of tokens see later ones."""
    plain, mask = tiny("llama", num_hidden_layers=1), torch.zeros(2, 1, 14, 14)
    plain.model.layers[0].self_attn.scaling = 2e4
    mask[..., 9:] = -4e4
    expected = plain(IDS, mask, use_cache=False).logits
    assert (expected - plain(IDS, mask * 1e9, use_cache=False).logits).abs().max() > 0.1
    model = patch(plain) if through == "patch" else torch.compile(plain, backend="pypto")
    with mock.patch.multiple(masks, MOST_ELEMENTS=1 if in_blocks else 1 << 21, _LEAST_TOKENS=4):
        assert_close_in_fp32(model(IDS, mask, use_cache=False).logits, expected)
    assert fused_layers(ran) == (2 * (4 + 3) if in_blocks else 1)


def test_v32_through_the_backend_in_blocks(ran):
    plain = tiny("deepseek_v32", num_hidden_layers=1)
    with mock.patch.multiple(masks, MOST_ELEMENTS=1, _LEAST_TOKENS=4):
        actual = torch.compile(plain, backend="pypto")(IDS, RIGHT).logits
    assert_close_in_fp32(actual, plain(IDS, RIGHT).logits)
    assert ran.launches.count(("mla_front", "cpu")) >= 8


def test_a_mask_for_each_head_is_eagers(ran):
    mask = torch.rand(2, 6, 14, 14)
    with pytest.warns(FusionWarning, match="differs between heads"):
        assert_close_in_fp32(*(model(IDS, mask).logits for model in twins()))


def _peak_bytes(run):
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return torch.tensor([size for _, size in changes]).cumsum(0).max().item()


@pytest.mark.parametrize(
    ("kind", "side", "config"),
    [("dynamic", "left", {}), (None, "right", WINDOW), ("paged", "right", WINDOW)],
)
def test_a_padded_calls_memory_grows_linearly(kind, side, config):
    narrow = {"hidden_size": 16, "num_attention_heads": 2, "head_dim": 8, "intermediate_size": 16}
    model, plain = twins(**narrow, **config)

    def peak(model, tokens):
        ids, mask = prompts(tokens, tokens // 2, side=side)
        cache = {"paged": PagedCache(), "dynamic": transformers.DynamicCache()}.get(kind)
        return _peak_bytes(lambda: model.model(ids, mask, cache=cache, use_cache=bool(kind)))

    short = peak(model, 3000)
    assert short <= peak(plain, 3000) / 2
    assert peak(model, 9000) <= 3 * short
