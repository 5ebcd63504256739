"""Top-k for the references, and how near each token's choice came to a tie.

At a near tie, rounding decides, and either choice is right. Comparisons leave such tokens out
instead of allowing a larger error for all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

_margins = ContextVar[Tensor | None]("margins", default=None)


@contextmanager
def margins(tokens: int) -> Iterator[Tensor]:
    """For each token, the least gap between a score that was chosen and one that was not.

    It is relative to the spread of that choice's scores, and infinite where nothing was left out.
    """
    found = torch.full((tokens,), torch.inf, device="cpu")
    token = _margins.set(found)
    try:
        yield found
    finally:
        _margins.reset(token)


def top(scores: Tensor, k: int, first: int = 0) -> Tensor:
    """[rows, n] -> [rows, k]: where the largest scores above -inf are, then -1.

    The rows are the call's tokens from `first` on.
    """
    scores = F.pad(scores, (0, max(k + 1 - scores.shape[1], 0)), value=-torch.inf)
    best, where = scores.topk(k + 1)
    if (found := _margins.get()) is not None:
        finite = scores.where(scores.isfinite(), torch.nan)
        spread = (finite - finite.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
        gap = ((best[:, k - 1] - best[:, k]) / spread).nan_to_num(0, torch.inf)
        rows = found[first : first + len(scores)]
        rows.copy_(rows.minimum(gap.masked_fill(best[:, k].isneginf(), torch.inf).cpu()))
    return where[:, :k].masked_fill(best[:, :k].isneginf(), -1)
