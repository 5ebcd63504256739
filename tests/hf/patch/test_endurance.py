"""Many requests, several threads, interrupts and long contexts."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.helpers.models import CACHE, assert_close_in_fp32, prompts, tiny
from torch_pypto import PagedCache, patch
from torch_pypto._runtime import dispatch


def generate(model, seed, count=20, **options):
    rng = random.Random(seed)
    ids, mask = prompts(*(rng.randint(1, 140) for _ in range(rng.randint(1, 4))), seed=seed)
    return model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_thousand_requests_leave_memory_flat():
    model, resident = patch(tiny(dtype=torch.bfloat16), strict=True), []
    for seed in range(1000):
        generate(model, seed, 1 + seed % 4, num_beams=1 + (seed % 7 == 0))
        if seed in (299, 999):
            gc.collect()
            resident.append((psutil.Process().memory_info().rss, len(gc.get_objects())))
    (before, objects), (after, objects_after) = resident
    assert after - before < 16 << 20  # one page kept for each request would be 90 MiB
    assert objects_after - objects < 20 * dispatch._MOST_PLANS


def test_two_threads_generate_at_once(threads, ran):
    threads(2)
    model, plain = patch(tiny(), strict=True), tiny()
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda seed: generate(model, seed), range(8)))
    assert all(torch.equal(tokens, generate(plain, seed)) for seed, tokens in enumerate(actual))
    assert len(ran.launches) == 8 * 20 * 3


@pytest.mark.parametrize("tokens", [1, 6])
def test_an_interrupt_at_any_call_leaves_model_and_cache_usable(tokens):
    model, (ids, _) = patch(tiny(), strict=True), prompts(8 + tokens, 8 + tokens)
    expected = tiny()(ids).logits[:, 8:]
    left, interrupts = 0, 0

    def interrupt(frame, event, _):
        nonlocal left
        if event == "call" and "torch_pypto/" in frame.f_code.co_filename:
            left -= 1
            if left == 0:
                raise KeyboardInterrupt

    while left <= 0:
        cache = PagedCache(page_size=4)
        model(ids[:, :8], **{CACHE: cache})
        left = interrupts = interrupts + 1
        try:
            sys.setprofile(interrupt)
            model(ids[:, 8:], **{CACHE: cache})
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert cache.get_seq_length() in (8, 8 + tokens)
        if cache.get_seq_length() == 8:
            assert_close_in_fp32(model(ids[:, 8:], **{CACHE: cache}).logits, expected)
        assert cache.pages_in_use == 2 * -(-(8 + tokens) // 4)
    assert interrupts > 50


def test_a_steps_memory_does_not_follow_the_context(ran):
    model, allocated = patch(tiny(), strict=True), []
    for context in (1024, 10240):
        cache, past = PagedCache(), torch.randn(1, 2, context - 9, 64)
        for layer in range(2):
            cache.update(past, past, layer)
        model(torch.tensor([[5]]), **{CACHE: cache})  # which moves them to pages
        with torch.profiler.profile(profile_memory=True) as profile:
            model(torch.tensor([[5]]), **{CACHE: cache})
        allocated.append(sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()))
        assert cache.pages_in_use == context // 128
    assert allocated[1] <= 1.1 * allocated[0]
    assert ran.launches.count(("decode_layer", "cpu")) == 8
