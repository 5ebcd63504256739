"""A step on a PagedCache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _dense_cache, _sharing
from .._errors import Reason, Refusal
from .cache import PagedCache
from .layers import Weights
from .settings import Settings
from .step import Paging, Step, launch


class PagedStep(Step):
    """`mask` is the model's attention_mask. Only a two-dimensional one says what is padding."""

    needs_mask = False

    def __init__(
        self, settings: Settings, batch: int, each: int, cache: PagedCache, mask: Tensor | None
    ) -> None:
        super().__init__(settings, batch, each)
        self.cache = cache
        self.is_custom = mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)
        self.mask = None if self.is_custom else mask

    def declines(self, weights: Weights) -> Refusal | None:
        if self.is_custom:
            return Refusal(
                Reason.MASK, "a 4-D attention mask fuses on a DynamicCache, not a PagedCache"
            )
        return None

    def begin(self) -> None:
        cache, past = self.cache, self.cache.get_seq_length()
        self._by_window: dict[int, Paging] = {}
        self._shown, new = None, None  # `_shown` is a mask that may hide more than the padding
        if self.mask is not None:
            if len(self.mask) != self.batch:
                raise ValueError(
                    f"attention_mask has {len(self.mask)} rows for a batch of {self.batch}"
                )
            missing = past + self.each - self.mask.shape[1]
            self._shown = (F.pad(self.mask, (0, missing)) if missing else self.mask).bool()
            # Reading a device's mask would stall every decode step, so there it is always applied.
            if self._shown.is_cpu or self.each > 1:
                shown, real = self._shown.cpu(), cache._sequences.real
                new = None if shown[:, past:].all() else shown[:, past:]
                if shown[:, :past].all() if real is None else torch.equal(shown[:, :past], real):
                    self._shown = None
        self.lock = cache._pool.lock
        with self.lock:
            cache._placement = self._placement = cache._sequences.place(self.batch, self.each, new)
            cache._step = self

    def end(self, completed: bool) -> None:
        if completed:
            self.cache._sequences.commit(self._placement)
        self.cache._step = self.cache._placement = None

    def run(
        self, weights: Weights, hidden: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        paging = self._by_window.get(weights.window)
        if paging is None:
            paging = self._by_window[weights.window] = self._paging(weights.window, hidden.device)
        with self.lock:
            return launch(
                self.settings, hidden, weights, rope, self._pages(weights, hidden), paging
            )

    def _pages(self, weights: Weights, like: Tensor) -> tuple[Tensor, Tensor]:
        pool = self.cache._pool
        if weights.layer not in pool.layers:
            heads = weights.kv_heads, weights.head_dim
            pool.open(weights.layer, heads, heads, like)
        return pool.pages(weights.layer)

    def _paging(self, window: int, device: torch.device) -> Paging:
        placed, real = self._placement, self._placement.real
        # A window counts columns. Pages count tokens: the same, unless padding follows some.
        by_column = bool(window) and real is not None and bool((real[:, :-1] & ~real[:, 1:]).any())
        mask = None
        if self._shown is not None or by_column:
            mask = self._mask(window if by_column else 0, device)
            _sharing.tell(mask, _sharing.Fact.ONLY_HIDES, True)
        starts = None
        if self.each > 1:
            on_host = _dense_cache.query_starts(self.batch, self.each, placed.slots.device)
            starts = _sharing.upload(on_host, device)
        slots, table, lengths = (
            _sharing.upload(each, device)
            for each in (placed.slots, placed.block_table, placed.lengths)
        )
        return Paging(slots, table, lengths, starts, mask, 0 if by_column else window)

    def _mask(self, window: int, device: torch.device) -> Tensor:
        """Over the tokens in the pages."""
        real, past = self._placement.real, self.cache.get_seq_length()
        if real is None:
            columns = torch.arange(past + self.each, device=device).expand(self.batch, -1)
        else:
            order = real.int().argsort(dim=1, descending=True, stable=True)
            columns = _sharing.upload(order, device)
        if self._shown is None:
            shown = torch.ones_like(columns, dtype=torch.bool)[:, None]
        else:
            shown = self._shown.to(device).gather(1, columns)[:, None]
        if window:
            queries = torch.arange(past, past + self.each, device=device)
            shown = shown & (queries[:, None] - columns[:, None] < window)
        return _dense_cache.additive_mask(shown.expand(-1, self.each, -1))
