"""Choosing each request's next token by its own settings.

transformers' batches share one random generator, sort the whole vocabulary for every request, and
ignore penalties, and also the temperature if the model is greedy by default.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_TEMPERATURE = 1e-5
_LIKELY = 256  # so many tokens nearly always add up to top_p, and then no more are sorted


class Spread(NamedTuple):
    """Which tokens may be drawn. A `top_k` of 0 is all."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Sampling:
    """It has no state, so a reply is the same in any batch, after an eviction and on every rank."""

    spread: Spread
    seed: int
    prompt_tokens: int
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def is_greedy(self) -> bool:
        return self.spread.temperature < _LEAST_TEMPERATURE or self.spread.top_k == 1


class Row(NamedTuple):
    """`earlier` and `later` together are the prompt and the reply so far."""

    sampling: Sampling
    earlier: Sequence[int]
    later: Sequence[int] = ()


def _adjust(scores: Tensor, row: Row) -> None:
    """scores: [vocab], changed in place."""
    sampling, added = row.sampling, defaultdict(float, row.sampling.logit_bias)
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor([*{*row.earlier, *row.later}], device=scores.device)
        held = scores[seen]
        scores[seen] = torch.where(held < 0, held * penalty, held / penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        reply = chain(row.earlier[sampling.prompt_tokens :], row.later)
        for token, count in Counter(reply).items():
            added[token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    if added:
        scores[list(added)] += scores.new_tensor(list(added.values()))


def _candidates(scores: Tensor, spread: Spread) -> tuple[Tensor, Tensor | None]:
    """Weights [rows, n], and their tokens unless they are the whole vocabulary in its order."""
    vocab, tokens = scores.shape[1], None
    if 0 < spread.top_k < vocab:
        scores, tokens = scores.topk(spread.top_k)
    weights = (scores / spread.temperature).softmax(1)
    if spread.top_p < 1:
        if tokens is None:
            likely, tokens = weights.topk(min(_LIKELY, vocab))
            if bool((likely.sum(1) < spread.top_p).any()):
                likely, tokens = weights.sort(descending=True)
            weights = likely
        weights[:, 1:] *= weights.cumsum(1)[:, :-1] < spread.top_p
    if spread.min_p:
        weights *= weights >= spread.min_p * weights.amax(1, keepdim=True)
    return weights, tokens


def _draw(scores: Tensor, spread: Spread, rows: Sequence[Row]) -> Tensor:
    """scores: [rows, vocab] -> tokens [rows]"""
    weights, tokens = _candidates(scores, spread)
    keys = (f"{row.sampling.seed} {len(row.earlier) + len(row.later)}" for row in rows)
    shares = weights.new_tensor([[1 - random.Random(key).random()] for key in keys])
    totals = weights.cumsum(1)
    drawn = torch.searchsorted(totals, shares * totals[:, -1:]).clamp(max=totals.shape[1] - 1)
    return (drawn if tokens is None else tokens.gather(1, drawn))[:, 0]


def choose(scores: Tensor, rows: Sequence[Row]) -> Tensor:
    """Makes each row's next token the largest of its fp32 `scores` [rows, vocab], in place."""
    alike = defaultdict[Spread, list[int]](list)
    for at, row in enumerate(rows):
        _adjust(scores[at], row)
        if not row.sampling.is_greedy:
            alike[row.sampling.spread].append(at)
    for spread, places in alike.items():
        scores[places, _draw(scores[places], spread, [rows[at] for at in places])] = torch.inf
    return scores
