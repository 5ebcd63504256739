"""Top-p after top-k, without sorting the logits that top-k has removed."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from .. import provenance
from .overrides import Override

_LEAST_TOP_P = 1e-3  # from here on the best token stays, however the sums round


class _Cut(NamedTuple):
    """For each row: the least logit that stays, its probability, and that of all lesser ones."""

    logit: Tensor
    probability: Tensor
    below: Tensor
    kth: Tensor  # the least that top-k leaves


def _cut(scores: Tensor, top_k: int, top_p: float) -> _Cut:
    """Top-k keeps all that tie with the k-th, which 16-bit logits often do."""
    values = scores.topk(top_k).values.flip(1)
    least, best = values[:, :1], values[:, -1:]
    masses = (values - best).exp()
    tied = masses[:, :1] * (scores == least).sum(1, keepdim=True, dtype=torch.int32)
    masses = torch.cat([tied, masses[:, 1:] * (values[:, 1:] > least)], 1)
    scale = masses.sum(1, keepdim=True).reciprocal()
    masses = masses * scale
    logit = values.masked_fill(masses.cumsum(1) <= 1 - top_p, torch.inf).amin(1, keepdim=True)
    below = (masses * (values < logit)).sum(1, keepdim=True)
    return _Cut(logit, (logit - best).exp() * scale, below, least)


def _removed_in_stable_order(scores: Tensor, cut: _Cut, top_p: float) -> Tensor:
    is_tied = scores == cut.logit
    reached = cut.below + is_tied.cumsum(1, dtype=torch.float32) * cut.probability
    return (scores < cut.logit) | (is_tied & (reached <= 1 - top_p))


def _as_the_host_sorts(scores: Tensor, cut: _Cut, top_p: float) -> Tensor:
    """The host's order of equal logits depends on the whole row, as top-k leaves it."""
    is_tied = cut.below + cut.probability <= 1 - top_p
    # `threshold` is ten times as fast as `where`. Its bound goes too, and may not be subnormal.
    bounds = torch.where(is_tied, cut.kth, cut.logit) - torch.finfo(scores.dtype).tiny
    bounds = bounds.nextafter(bounds.new_tensor(-torch.inf))
    pairs = zip(scores, bounds[:, 0].tolist(), strict=True)
    out = torch.stack([torch.threshold(row, bound, -torch.inf) for row, bound in pairs])
    if len(rows := is_tied.nonzero()[:, 0]):
        ordered, order = torch.sort(out[rows])
        first = int(torch.searchsorted(ordered, bounds[rows], right=True).min())
        left, own = ordered[:, first:], _Cut(*(each[rows] for each in cut))
        left = left.masked_fill(_removed_in_stable_order(left, own, top_p), -torch.inf)
        out[rows[:, None], order[:, first:]] = left
    return out


def top_k_then_top_p(scores: Tensor, top_k: int, top_p: float) -> Tensor:
    """scores: fp32 [batch, vocab]. A device is not waited for.

    Where top-p cuts between equal logits, the order of transformers' sort decides. CUDA's is
    stable. The host's is not, so there such a row is sorted after all.
    """
    cut = _cut(scores, top_k, top_p)
    if scores.is_cpu:
        return _as_the_host_sorts(scores, cut, top_p)
    return scores.masked_fill(_removed_in_stable_order(scores, cut, top_p), -torch.inf)


def _is_stock(processor: Any, kind: Any) -> bool:
    return (
        processor.__class__ is kind
        and processor.filter_value == -torch.inf
        and provenance.of_class(kind, "__call__").replaced is None
    )


class Processors(LogitsProcessorList):
    """It holds transformers' own processors, since other code looks for them by class."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        for index, (k, p) in enumerate(pairwise(self)):
            if _is_stock(k, TopKLogitsWarper) and _is_stock(p, TopPLogitsWarper):
                before, both, after = self[:index], [k, p], self[index + 2 :]
                scores = LogitsProcessorList(before)(input_ids, scores, **kwargs)
                if (
                    (scores.dim(), scores.dtype, p.min_tokens_to_keep) == (2, torch.float32, 1)
                    and k.top_k < scores.shape[1]
                    and p.top_p >= _LEAST_TOP_P
                ):
                    scores, both = top_k_then_top_p(scores, k.top_k, p.top_p), []
                return LogitsProcessorList(both + after)(input_ids, scores, **kwargs)
        return super().__call__(input_ids, scores, **kwargs)


class MakeProcessors(Override):
    method = "_get_logits_processor"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        made = self.plain(*args, **kwargs)
        return Processors(made) if type(made) is LogitsProcessorList else made
