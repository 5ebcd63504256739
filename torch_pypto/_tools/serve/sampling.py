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


class Spread(NamedTuple):
    """Which tokens may be drawn. A `top_k` of 0 is all."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Sampling:
    """It has no state, so it draws alike in any batch, after an eviction and on every rank."""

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


def _draw(scores: Tensor, spread: Spread, rows: Sequence[Row]) -> Tensor:
    """scores: [rows, vocab] -> tokens [rows]

    Nothing is sorted for `top_p`. If the tokens that are likelier than the one drawn add up to it,
    another is drawn from among them.
    """
    tokens = None
    if 0 < spread.top_k < scores.shape[1]:
        scores, tokens = scores.topk(spread.top_k)
    weights = (scores / spread.temperature).softmax(1)
    if spread.min_p:
        weights *= weights >= spread.min_p * weights.amax(1, keepdim=True)
    dice = [random.Random(f"{x.sampling.seed} {len(x.earlier) + len(x.later)}") for x in rows]
    drawn, left = scores.new_zeros(len(rows), 1, dtype=torch.long), list(range(len(rows)))
    while left:
        totals = weights.cumsum(1)
        marks = totals[:, -1:] * weights.new_tensor([[1 - dice[at].random()] for at in left])
        drawn[left] = picks = torch.searchsorted(totals, marks).clamp(max=totals.shape[1] - 1)
        if spread.top_p == 1:
            break
        weights *= weights > weights.gather(1, picks)
        again = [at for at, x in enumerate(weights.sum(1).tolist()) if x and x >= spread.top_p]
        weights, left = weights[again], [left[at] for at in again]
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
