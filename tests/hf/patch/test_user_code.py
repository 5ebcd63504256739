"""Code that runs within a step sees what it would in eager, and has the same effect."""

import copy
from unittest import mock

import pytest
import torch
import transformers

from tests.helpers.models import assert_close_in_fp32, prompts
from tests.helpers.twins import (
    COUNTING,
    WINDOW,
    caches,
    fused_layers,
    generated_logits,
    twins,
    watched,
)

IDS, MASK = prompts(13, 9)
each_kind = pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", *COUNTING])


@pytest.fixture(autouse=True)
def _unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def _lens(model, seen):
    def look(module, args, out):
        seen.append(model.lm_head(out.reshape(2, -1, out.shape[-1])[:, -1]).clone())

    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm):
        module.register_forward_hook(look)


def _steer_in_place(model, seen):
    model.model.layers[0].register_forward_hook(lambda _, args, out: out.add_(0.1))


def _another_model_call(model, seen):
    def call(*_):
        handle.remove()
        seen.append(model(IDS[:, -2:]).logits[:, -1])

    handle = model.model.layers[0].register_forward_hook(call)


def _hook_a_later_layer(model, seen):
    def install(module, args, out):
        if out.shape[1] == 1 and not seen:
            seen.append(torch.ones(1))
            model.model.layers[1].mlp.register_forward_hook(lambda *call: call[2] * 2)

    model.model.layers[0].register_forward_hook(install)


def _change_a_later_layer(model, seen):
    attention = model.model.layers[1].self_attn

    def change(*_):
        attention.scaling *= 1.5

    model.model.layers[0].register_forward_hook(change)


def _edit_the_cache(model, seen):
    def edit(module, args, kwargs, out):
        kwargs["cache"].layers[0].keys.mul_(0.8)

    model.model.layers[0].register_forward_hook(edit, with_kwargs=True)


def _change_the_tables(model, seen):
    def change(module, args, kwargs):
        tables = kwargs["position_embeddings"]
        cos = (tables["main"] if isinstance(tables, dict) else tables)[0]
        cos.mul_(torch.linspace(0.5, 1, cos.shape[-1]))

    model.model.layers[1].register_forward_pre_hook(change, with_kwargs=True)


def _read_the_arguments(model, seen):
    def look(module, args, kwargs, out):
        seen.append(out * kwargs["position_ids"].max())

    model.model.layers[0].register_forward_hook(look, with_kwargs=True)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: args[0] * 1.1)
    model.model.layers[1].register_forward_pre_hook(lambda _, *given: given, with_kwargs=True)


def _change_the_mask_without_a_trace(model, seen):
    def change(module, args, kwargs, out):
        mask = kwargs["attention_mask"]
        mask = mask["sliding_attention"] if isinstance(mask, dict) else mask
        if mask.dim() == 2:
            mask.data[0] = mask[1]
        else:
            mask.data[0, ..., -2] = mask.min()

    model.model.layers[0].register_forward_hook(change, with_kwargs=True)


def _run_a_layer_twice(model, seen):
    def again(module, args, kwargs, out):
        return module.forward(out, **kwargs | {"cache": None}) if out.shape[1] > 1 else out

    model.model.layers[0].register_forward_hook(again, with_kwargs=True)


def _hook_the_rope(model, seen):
    model.model.rotary_emb.register_forward_hook(lambda _, args, out: out[::-1])


# With how many of three steps fuse in every family. The others do wherever pages are not needed.
HOOKS = {
    _lens: 3,
    _steer_in_place: 3,
    _another_model_call: 3,
    _read_the_arguments: 3,
    _hook_a_later_layer: 1,
    _change_a_later_layer: 0,
    _edit_the_cache: 0,
    _change_the_tables: 0,
    _change_the_mask_without_a_trace: 0,
    _run_a_layer_twice: 0,
    _hook_the_rope: 0,
}


@each_kind
@pytest.mark.parametrize("hook", HOOKS)
def test_hooks(hook, family):
    models, results = twins(family), []
    with watched() as record:
        for model in models:
            hook(model, seen := [])
            results.append([generated_logits(model, IDS, MASK), *seen])
    for actual, expected in zip(*results, strict=True):
        assert_close_in_fp32(actual, expected)
    layers = len(models[0].model.layers)
    steps = HOOKS[hook] if family in COUNTING or hook is _hook_a_later_layer else 3
    assert fused_layers(record) >= steps * layers
    assert bool(record.refusals) == (steps < 3)


def _scale(model):
    model.model.layers[1].self_attn.scaling *= 3


def _swap_a_weight(model):
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight


@pytest.mark.parametrize(
    ("kind", "when", "change"),
    [
        (None, "in a hook", _scale),
        (None, "in a hook", _swap_a_weight),
        (None, "before the call", _scale),
        pytest.param("paged", "in a hook", _scale, marks=pytest.mark.thorough),
    ],
)
def test_a_change_that_a_compiled_step_makes_itself(kind, when, change):
    models, logits = twins(), []
    for model, cache in zip(models, caches(models[1]), strict=True):

        def step(model=model, cache=cache if kind else None):
            if when == "before the call":
                change(model)
            return model(IDS[:1], cache=cache, use_cache=bool(kind)).logits

        if when == "in a hook":
            model.model.layers[0].register_forward_hook(lambda *_, model=model: change(model))
        if model is models[0]:
            with watched() as record:
                logits.append(torch.compile(step, backend="eager", fullgraph=not kind)())
            assert fused_layers(record) >= 1
        else:
            logits.append(step())
    assert_close_in_fp32(*logits)


def test_a_compiled_step_on_pages_stays_whole_under_a_hook(ran):
    models, seen = twins(), []
    for model in models:
        model.model.layers[0].register_forward_hook(lambda _, args, out: seen.append(out * 2))
    pairs = zip(
        (torch.compile(models[0], backend="eager", fullgraph=True), models[1]),
        caches(models[1]),
        strict=True,
    )
    assert_close_in_fp32(*(model(IDS, MASK, cache=cache).logits for model, cache in pairs))
    assert_close_in_fp32(*seen)
    assert fused_layers(ran) == 2


@each_kind
@pytest.mark.parametrize("action", ["read", "edit", "copy"])
def test_a_hook_that_holds_the_cache(family, action):
    models, results = twins(family), []
    for model, cache in zip(models, caches(models[1]), strict=True):
        model(IDS[:, :9], cache=cache)
        seen = []

        def hook(*_, cache=cache, seen=seen):
            assert [cache.get_seq_length(i) for i in (0, 1)] == [11, 9]
            held = copy.deepcopy(cache) if action == "copy" else cache
            seen.append(held.layers[0].keys.mul_(0.5 if action == "edit" else 1).clone())

        with watched(), model.model.layers[0].register_forward_hook(hook):
            seen.append(model(IDS[:, 9:11], cache=cache).logits)
        with watched():
            results.append([*seen, model(IDS[:, 11:], cache=cache).logits])
    for actual, expected in zip(*results, strict=True):
        assert_close_in_fp32(actual, expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_a_loop_of_the_users_own_fuses_on_what_it_gives(family, attention, ran):
    def loop(model, cache, start, stop):
        decoder = model.model
        x = decoder.embed_tokens(IDS[:, start:stop])
        tables = decoder.rotary_emb(x, torch.arange(start, stop)[None])
        for layer in decoder.layers:
            x = layer(x, position_embeddings=tables, cache=cache) * 0.9 + 0.1
        return x

    models = twins(family, attention)
    pairs = list(zip(models, caches(models[1]), strict=True))
    for span in ((0, 7), (7, 8), (8, 11)):
        assert_close_in_fp32(*(loop(*pair, *span) for pair in pairs))
    assert fused_layers(ran) == 6


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize("kind", ["paged", "dynamic", "static"])
def test_a_layer_that_is_skipped_for_a_token(kind, skipped):
    models, logits = twins(), []
    for model, cache in zip(models, caches(models[1]), strict=True):
        if kind == "static":
            cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        elif kind == "dynamic":
            cache = caches(model)[1]
        with watched():
            model(IDS[:, :5], cache=cache)
            with mock.patch.object(model.model.layers[skipped], "forward", lambda x, **_: x):
                model(IDS[:, 5:6], cache=cache)
        with watched() as record:
            logits.append(model(IDS[:, 6:7], cache=cache).logits)
        assert fused_layers(record) == (2 if model is models[0] else 0)
    assert_close_in_fp32(*logits)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("behind", [0, 1])
def test_a_static_cache_whose_layers_hold_different_counts(behind, compiled, ran):
    models, logits = twins(), []
    for model in models:
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        model(IDS[:, :8], MASK[:, :8], cache=cache)
        cache.layers[behind].crop(-2)
        is_compiled = compiled and model is models[0]
        step = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
        decoded = step(IDS[:, 8:9], MASK, cache=cache).logits
        logits.append(torch.cat([decoded, model(IDS[:, 9:], MASK, cache=cache).logits], 1))
    assert_close_in_fp32(*logits)
    assert fused_layers(ran) == 6


def test_keys_that_were_dropped_from_a_sliding_cache_layer():
    models, logits = twins(**WINDOW | {"sliding_window": 12}), []
    for model in models:
        cache = model(IDS[:, :8]).cache
        held = cache.layers[1]
        held.keys, held.values = held.keys[:, :, 2:], held.values[:, :, 2:]
        with watched():
            logits.append(model(IDS[:, 8:9], cache=cache).logits)
    assert_close_in_fp32(*logits)


def test_an_embedding_hook_that_adds_tokens(ran):
    models, extra = twins(), torch.randn(2, 3, 96)
    for model in models:
        model.model.embed_tokens.register_forward_hook(lambda *call: torch.cat([extra, call[2]], 1))
    pairs = zip(models, caches(models[1]), strict=True)
    assert_close_in_fp32(*(model(IDS, cache=cache).logits for model, cache in pairs))
    assert fused_layers(ran) == 2


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_step_that_fails_leaves_no_blank_keys_in_transformers_cache(kind):
    model, plain = twins(
        use_sliding_window=kind == "dynamic", sliding_window=4, max_window_layers=1
    )
    cache = transformers.DynamicCache(config=plain.config)
    if kind == "static":
        cache = transformers.StaticCache(config=plain.config, max_cache_len=16)
    model(IDS[:, :8], cache=cache)
    interrupted = mock.patch("torch_pypto._runtime.program.run", side_effect=KeyboardInterrupt)
    with interrupted, pytest.raises(KeyboardInterrupt):
        model(IDS[:, :1], cache=cache)
    assert_close_in_fp32(model(IDS[:, 8:], cache=cache).logits, plain(IDS).logits[:, 8:])
