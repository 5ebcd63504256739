"""PagedCache against plain lists."""

import copy
import pickle
import random

import pytest
import torch

from tests.models import CACHE, assert_close_in_fp32, forced_logits, prompts, tiny
from torch_pypto import CacheFullError, PagedCache, patch

PAGE = 4


def append(cache, rows):
    """As a patched model would. A row holds a number for each token, and None for padding."""
    real = torch.tensor([[value is not None for value in row] for row in rows])
    placed = cache._sequences.place(*real.shape, None if real.all() else real)
    if not cache._pool.layers:
        cache._pool.open(0, [(1, 1, 1)] * 2, torch.empty(0))
    values = torch.tensor([value for row in rows for value in row if value is not None])
    for pages in cache._pool.pages(0):
        pages.view(-1)[placed.slots[real.flatten()].long()] = values.float()
    cache._sequences.commit(placed)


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
