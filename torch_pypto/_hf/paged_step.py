"""A step on a PagedCache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _dense_cache, _sharing
from .._errors import Reason, Refusal
from .cache import PagedCache
from .plan import Layer, Named
from .rings import RingStep
from .settings import Settings
from .step import Step, cache_arguments


class PagedStep(Step):
    """`mask` is the model's attention_mask. Only a two-dimensional one says what is padding."""

    # The decoder's layers by index, once a compiled graph has asked for one.
    layers: dict[int, Layer] | None = None

    def __init__(
        self, settings: Settings, batch: int, each: int, cache: PagedCache, mask: Tensor | None
    ) -> None:
        super().__init__(settings, batch, each)
        self.cache = cache
        self.is_custom = mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)
        self.mask = None if self.is_custom else mask

    def declines(self, layer: Layer) -> Refusal | None:
        if self.is_custom:
            return Refusal(
                Reason.MASK, "a 4-D attention mask fuses on a DynamicCache, not a PagedCache"
            )
        return None

    def begin(self) -> None:
        cache, past = self.cache, self.cache.get_seq_length()
        self._pagings: dict[tuple[int, torch.device], Named] = {}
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
        self._rings: RingStep | None = None

    def end(self, completed: bool) -> None:
        if completed:
            rings = None if self._rings is None else self._rings.after
            self.cache._sequences.commit(self._placement, rings)
        self.cache._step = self.cache._placement = None

    def counts(self) -> Tensor:
        """[batch, each]: how many of a sequence's tokens are not padding, up to each new one."""
        return self._placement.lengths.view(self.batch, self.each)

    def upload_counts(self, device: torch.device) -> Tensor:
        return _sharing.upload(self.counts(), device)

    def launch(self, layer: Layer, rows: Tensor, supplied: Named, mask: Tensor | None) -> Tensor:
        with self.lock:
            out = super().launch(layer, rows, supplied, mask)
            if self._rings is not None:
                self._rings.finish(layer)
            return out

    def from_cache(self, layer: Layer, like: Tensor, mask: Tensor | None) -> Named:
        pool, stores = self.cache._pool, layer.paged
        if (key := (layer.window, layer.device)) not in self._pagings:
            self._pagings[key] = self._paging(*key)
        if layer.index not in pool.layers:
            pool.open(layer.index, [(store.rate, *store.shape) for store in stores], like)
        named = self._pagings[key] | cache_arguments(stores, pool.pages(layer.index))
        if len(stores) == len(layer.stores):
            return named
        self._rings = self._rings or RingStep(self.cache._sequences, self._placement)
        return named | self._rings.arguments(layer, named, like)

    def _paging(self, window: int, device: torch.device) -> Named:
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
        return {
            "slots": slots,
            "block_table": table,
            "lengths": lengths,
            "query_starts": starts,
            "mask": mask,
            "window": window,
        }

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
