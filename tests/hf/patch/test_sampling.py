"""Top-k and top-p in one, beside transformers' two."""

import functools
from unittest import mock

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tests.helpers.models import prompts
from tests.helpers.twins import generated, twins
from torch_pypto._hf.patch import sampling

SAMPLED = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95, "max_new_tokens": 8}
LOGITS = {
    "distinct": lambda x: 3 * x,
    "bf16": lambda x: (x + 20).bfloat16().float() / 0.6,
    "few values": torch.round,
    "all equal": torch.zeros_like,
    "fewer than k allowed": lambda x: x.masked_fill(torch.arange(x.shape[1]) % 997 > 0, -torch.inf),
}


@pytest.mark.parametrize("kind", LOGITS)
@pytest.mark.parametrize(("k", "p"), [(20, 0.95), (1, 0.5), (50, 0.8), (3, 0.013)])
def test_the_same_logits_are_left(kind, k, p):
    scores = LOGITS[kind](torch.randn(16, 4099, generator=torch.Generator().manual_seed(0)))
    warpers = TopKLogitsWarper(k), TopPLogitsWarper(p)
    expected = warpers[1](None, warpers[0](None, scores))
    assert torch.equal(sampling.top_k_then_top_p(scores, k, p), expected)

    with mock.patch.object(torch, "sort", functools.partial(torch.sort, stable=True)):
        expected = warpers[1](None, warpers[0](None, scores))
    removed = sampling._removed_in_stable_order(scores, sampling._cut(scores, k, p), p)
    assert torch.equal(scores.masked_fill(removed, -torch.inf), expected)


def test_distinct_logits_are_not_sorted():
    processors = sampling.Processors([TopKLogitsWarper(20), TopPLogitsWarper(0.9)])
    with mock.patch.object(torch, "sort", side_effect=AssertionError):
        assert 0 < processors(None, torch.randn(1, 999)).isfinite().sum() < 20


def test_a_nan_is_not_hidden():
    scores = torch.randn(1, 99).index_fill(1, torch.tensor([7]), torch.nan)
    processors = sampling.Processors([TopKLogitsWarper(5), TopPLogitsWarper(0.9)])
    assert processors(None, scores)[0, 7].isnan()


@pytest.mark.compat
@pytest.mark.parametrize(
    ("options", "calls"), [({}, 8), ({"min_p": 0.1}, 8), ({"num_beams": 2}, 0)], ids=str
)
def test_a_seed_gives_the_plain_models_tokens(options, calls):
    outputs = []
    with mock.patch.object(sampling, "top_k_then_top_p", wraps=sampling.top_k_then_top_p) as short:
        for model in twins():
            torch.manual_seed(0)
            outputs.append(generated(model, *prompts(7, 4), **SAMPLED | options).sequences)
    assert torch.equal(*outputs)
    assert short.call_count == calls


def test_a_replaced_warper_is_called():
    with mock.patch.object(TopPLogitsWarper, "__call__", lambda _, ids, scores: scores * 0):
        processors = sampling.Processors([TopKLogitsWarper(2), TopPLogitsWarper(0.5)])
        assert processors(None, torch.ones(1, 9)).eq(0).all()
