"""PagedCache against plain lists, and as other libraries use a cache."""

import copy
import io
import pickle
import random

import pytest
import torch
import transformers

from tests.helpers.models import CACHE, assert_close_in_fp32, forced_logits, prompts, tiny
from tests.helpers.twins import (
    COUNTING,
    caches,
    fused_layers,
    generated,
    generated_logits,
    twins,
    watched,
)
from torch_pypto import CacheFullError, PagedCache, patch
from torch_pypto._hf.cache.layout import CacheSpec, LayerLayout

PAGE = 4
LAYOUT = (
    LayerLayout(
        (CacheSpec("keys", 1, 1), CacheSpec("values", 1, 1)), torch.float32, torch.device("cpu")
    ),
)


def append(cache, rows):
    """As a patched model would. A row holds a number for each token, and None for padding."""
    real = torch.tensor([[value is not None for value in row] for row in rows])
    room = cache.reserve(LAYOUT, *real.shape, None if real.all() else real)
    values = torch.tensor([value for row in rows for value in row if value is not None])
    for pages in room.open(0, LAYOUT[0]):
        pages.view(-1)[room.placement.slots[real.flatten()].long()] = values.float()
    room.close(0)
    cache.commit(room)


def assert_agrees(pairs):
    for cache, rows in pairs:
        assert cache.get_seq_length() == (len(rows[0]) if rows else 0)
        if rows:
            expected = [[value or 0 for value in row] for row in rows]
            assert cache.layers[0].keys[:, 0, :, 0].tolist() == expected
            needed = [-(-sum(value is not None for value in row) // PAGE) for row in rows]
            assert list(map(len, cache._sequences.tables)) == needed
    held = {page for cache, _ in pairs for row in cache._sequences.tables for page in row}
    assert pairs[0][0].pages_in_use == len(held)


@pytest.mark.parametrize("max_pages", [None, 24])
@pytest.mark.parametrize("seed", range(10))
def test_no_page_is_lost_or_shared_by_mistake(seed, max_pages):
    rng, numbers = random.Random(seed), iter(range(1, 1 << 20))
    pairs = [(PagedCache(page_size=PAGE, max_pages=max_pages), [])]
    pool = pairs[0][0]._pool

    def act(index):
        cache, rows = pairs[index]
        action = rng.choice(["append"] * 4 + ["fork", "crop", "reorder", "free"])
        if action == "append" or not rows:
            rows, count = rows or [[]] * rng.randint(1, 3), rng.choice([1, 1, 3, 9])
            new = [
                [next(numbers) if rng.random() > 0.15 else None for _ in range(count)] for _ in rows
            ]
            append(cache, new)
            rows = [old + more for old, more in zip(rows, new, strict=True)]
        elif action == "fork":
            pairs.append((copy.deepcopy(cache), rows))
        elif action == "crop":
            count = rng.randint(1, len(rows[0]))
            cache.crop(-count)
            rows = [row[:-count] for row in rows if row[:-count]]
        elif action == "reorder":
            order = rng.choices(range(len(rows)), k=rng.randint(1, 4))
            cache.reorder_cache(torch.tensor(order))
            rows = [rows[i] for i in order]
        elif len(pairs) > 1:
            del pairs[index]
            return
        pairs[index] = cache, rows

    for _ in range(200):
        try:
            act(rng.randrange(len(pairs)))
        except CacheFullError:
            assert max_pages is not None
        assert_agrees(pairs)
    pairs.clear()
    assert not pool.held()


def test_padding_takes_no_page():
    cache, (ids, mask) = PagedCache(page_size=PAGE), prompts(40, 3)
    patch(tiny())(ids, attention_mask=mask, **{CACHE: cache})
    assert (cache.get_seq_length(), cache.pages_in_use) == (40, 11)


def test_a_full_pool_gives_its_sizes_and_stays_usable():
    model, cache, (ids, _) = patch(tiny()), PagedCache(page_size=PAGE, max_pages=3), prompts(20)
    model(ids[:, :7], **{CACHE: cache})
    with pytest.raises(
        CacheFullError, match="needs 3 more pages of 4 tokens, and 2 of max_pages=3"
    ):
        model(ids[:, 7:], **{CACHE: cache})
    actual = model(ids[:, 7:12], **{CACHE: cache}).logits
    assert_close_in_fp32(actual, tiny()(ids[:, :12]).logits[:, 7:])


@pytest.mark.compat
def test_an_unpatched_model_can_use_it():
    model, (ids, mask) = tiny(), prompts(20, 9)
    assert_close_in_fp32(
        *(forced_logits(model, ids, mask, 4, kind) for kind in ("paged", "dynamic"))
    )


def test_survives_pickling_and_inference_mode():
    model, cache, (ids, _) = patch(tiny()), PagedCache(page_size=PAGE), prompts(12)
    with torch.inference_mode():
        model(ids[:, :7], **{CACHE: cache})
    for each in (pickle.loads(pickle.dumps(cache)), cache):
        assert_close_in_fp32(model(ids[:, 7:], **{CACHE: each}).logits, tiny()(ids).logits[:, 7:])


def test_another_batch_is_refused():
    model, cache, (ids, _) = patch(tiny()), PagedCache(), prompts(5, 5)
    model(ids, **{CACHE: cache})
    with pytest.raises(ValueError, match="holds 2 sequences, and the batch has 1"):
        model(ids[:1], **{CACHE: cache})


@pytest.mark.parametrize("sizes", [{"page_size": 0}, {"max_pages": -1}, {"page_size": 1.5}])
def test_wrong_sizes(sizes):
    with pytest.raises(ValueError, match=f"{next(iter(sizes))} must be a positive integer"):
        PagedCache(**sizes)


each_kind = pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", *COUNTING])


@each_kind
def test_reading_keys_gives_eagers_and_leaves_the_steps_fused(family, ran):
    (model, plain), (ids, _) = twins(family), prompts(21, 21)
    outputs = [generated(each, ids) for each in (model, plain)]
    for pair in zip(*(out.cache.layers for out in outputs), strict=True):
        assert_close_in_fp32(*(layer.keys for layer in pair))
        assert_close_in_fp32(*(layer.values for layer in pair))
    steps = zip((model, plain), outputs, strict=True)
    assert_close_in_fp32(*(each(ids[:, :1], cache=out.cache).logits for each, out in steps))
    assert outputs[0].cache.is_paged
    assert fused_layers(ran) == 4 * len(model.model.layers)


@pytest.mark.parametrize("layers", [(0, 1), (1,)], ids=["all", "one"])
def test_keys_may_be_dropped_as_a_compressor_does(layers, ran):
    models, (ids, _), logits = twins(), prompts(20, 20), []
    for model, cache in zip(models, caches(models[1]), strict=True):
        model(ids, cache=cache)
        for layer in (cache.layers[index] for index in layers):
            layer.keys, layer.values = layer.keys[:, :, ::3], layer.values[:, :, ::3]
        logits += [torch.cat([model(ids[:, i, None], cache=cache).logits for i in range(3)])]
    assert_close_in_fp32(*logits)
    assert fused_layers(ran) == 8


def test_an_edit_does_not_reach_a_copy():
    (model, plain), (ids, _), cache = twins(), prompts(12), PagedCache(page_size=PAGE)
    model(ids[:, :9], cache=cache)
    edited = copy.deepcopy(cache)
    edited.layers[0].values.zero_()
    model(ids[:, 9:], cache=edited)
    assert_close_in_fp32(model(ids[:, 9:], cache=cache).logits, plain(ids).logits[:, 9:])


def test_its_layers_cannot_be_replaced():
    cache = PagedCache()
    patch(tiny())(prompts(3)[0], cache=cache)
    with pytest.raises(NotImplementedError, match="use a DynamicCache"):
        cache.layers[0] = transformers.DynamicLayer()
    with pytest.raises(NotImplementedError, match="use a DynamicCache"):
        cache.layers[0].update = print


@pytest.mark.parametrize("base", [PagedCache, transformers.DynamicCache])
def test_a_subclass_with_its_own_update_is_called(base):
    class Halving(base):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    with watched() as record:
        assert_close_in_fp32(*(model(prompts(5)[0], cache=Halving()).logits for model in twins()))
    assert "has its own update" in record.refusals[0].detail


def test_prefix_tuning(ran):
    import peft

    config, logits = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), []
    for model in twins():
        torch.manual_seed(0)
        logits.append(generated_logits(peft.get_peft_model(model, config).eval(), *prompts(7, 4)))
    assert_close_in_fp32(*logits)
    assert fused_layers(ran) == 6


def test_after_reset_it_serves_any_model_and_leaves_its_copies_alone(ran):
    cache, kept = PagedCache(page_size=8, max_pages=12), []
    kinds = [("qwen3", {}), ("qwen3", {"head_dim": 16}), ("deepseek_v4", {}), ("deepseek_v3", {})]
    for batch, (family, config) in enumerate(kinds, 1):
        (model, plain), (ids, _) = twins(family, **config), prompts(*[9] * batch)
        cache.reset()
        model(ids[:, :8], cache=cache)
        kept.append((model, ids, copy.deepcopy(cache), plain(ids).logits[:, 8:]))
    for model, ids, held, expected in kept:
        assert_close_in_fp32(model(ids[:, 8:], cache=held).logits, expected)
    assert fused_layers(ran) == 18


def test_max_pages_holds_for_layers_that_do_not_fuse():
    model, cache, (ids, _) = tiny(), PagedCache(page_size=PAGE, max_pages=2), prompts(9)
    model(ids[:, :7], cache=cache)
    with pytest.raises(
        CacheFullError, match="needs 1 more pages of 4 tokens, and 2 of max_pages=2"
    ):
        model(ids[:, 7:], cache=cache)
    assert (cache.get_seq_length(), cache.pages_in_use) == (7, 2)


@each_kind
def test_what_is_saved_does_not_depend_on_other_sequences(family):
    model, (ids, _) = twins(family)[0], prompts(40, 40)

    def saved(others):
        cache = PagedCache(page_size=8)
        model(others, cache=cache)  # pages that are used again
        cache.reset()
        model(torch.stack([ids[0, :19], others[0, :19]]), cache=cache)
        model(others[:, :3], cache=cache)
        cache.crop(-3)
        cache.batch_select_indices(torch.tensor([0]))
        model(others[:1], cache=(sibling := copy.deepcopy(cache)))
        torch.save(cache, file := io.BytesIO())
        file.seek(0)
        held = torch.load(file, weights_only=False)._sequences
        assert sibling.pages_in_use > len(held.pool.held()) == 3
        return [
            x for group in (held.pool.layers, held.rings) for each in group.values() for x in each
        ]

    for first, second in zip(saved(ids.flip(1)), saved(prompts(40, 40, seed=1)[0]), strict=True):
        torch.testing.assert_close(first, second, rtol=1e-4, atol=1e-4)
