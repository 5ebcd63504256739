"""A reply as `generate` makes it: its text, its times, and what ran."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._runtime import events
from ..explain import FusedLayers, Report
from .stops import Stops


class Stream:
    """A stopping criterion, since a streamer hears of a token too late to make it the last."""

    def __init__(
        self, tokenizer: Any, prompt_tokens: int, stops: Sequence[str], prints: bool
    ) -> None:
        self._tokenizer, self._stops, self._prints = tokenizer, Stops(stops), prints
        self.text, self.is_interrupted = "", False
        self._prompt_tokens, self._new_tokens = prompt_tokens, 0
        self._times: list[float] = []  # the first is the start
        self._last_step = events.Record()
        # A token's text depends on the one before, and a character may take several.
        self._context: list[int] = []
        self._pending: list[int] = []

    @contextmanager
    def running(self) -> Iterator[dict[str, Any]]:
        """Gives the arguments for `generate`."""
        self._times = [time.perf_counter()]
        with events.record() as self._record:
            yield {"stopping_criteria": [self], "num_beams": 1}
        self._add(self._stops.feed(self._pending_text()) + self._stops.flush())
        if self._prints:
            print(flush=True)

    def __call__(self, ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        new = ids[0, self._prompt_tokens + self._new_tokens :].tolist()
        self._times.append(time.perf_counter())
        self._last_step.launches, self._record.launches = self._record.launches, []
        self._new_tokens += len(new)
        self._pending += new
        if (piece := self._pending_text()) and not piece.endswith("\ufffd"):
            self._context, self._pending = self._pending, []
            self._add(self._stops.feed(piece))
        return torch.full((len(ids),), self._stops.found or self.is_interrupted, device=ids.device)

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(tokens, skip_special_tokens=True)
            for tokens in (self._context, self._context + self._pending)
        )
        return after[len(before) :]

    def _add(self, piece: str) -> None:
        self.text += piece
        if self._prints:
            print(piece, end="", flush=True)

    def _pace(self) -> tuple[float, float | None]:
        start, first, *rest = self._times
        return 1e3 * (first - start), 1e3 * (rest[-1] - first) / len(rest) if rest else None

    def _fused(self, model: Any) -> FusedLayers:
        return FusedLayers.of(Report.of(self._last_step), model)

    def figures(self, model: Any) -> dict[str, Any]:
        first_ms, each_ms = self._pace()
        return {
            "text": self.text,
            "prompt_tokens": self._prompt_tokens,
            "new_tokens": self._new_tokens,
            "first_token_ms": first_ms,
            "ms_per_token": each_ms,
            **self._fused(model)._asdict(),
        }

    def summary(self, model: Any) -> str:
        first_ms, each_ms = self._pace()
        pace = "" if each_ms is None else f", {each_ms:.1f} ms per token"
        return f"first token in {first_ms:.0f} ms{pace}, {self._fused(model)}"
