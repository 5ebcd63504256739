"""A step on transformers' own dynamic or static cache, or on none."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from .. import _dense_cache
from .._errors import Reason, Refusal
from . import compat
from .layers import Weights
from .settings import Settings
from .step import Paging, Step, launch

# Their `update` returns the very memory that they keep, so an op can fill it in afterwards.
_IN_PLACE = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer)


class DenseStep(Step):
    def __init__(
        self, settings: Settings, batch: int, each: int, cache: Any, config: Any, mask: Any
    ) -> None:
        super().__init__(settings, batch, each)
        self.cache, self.implementation = cache, config._attn_implementation
        self.given_masks = list(mask.values()) if isinstance(mask, dict) else [mask]
        self._by_window: dict[int, Paging] = {}
        self._positions: Tensor | None = None  # of the new tokens in a static cache

    def _layer(self, index: int) -> Any:
        return self.cache.layers[index] if index < len(self.cache.layers) else None

    def declines(self, weights: Weights) -> Refusal | None:
        if self.implementation not in ("sdpa", "eager"):
            return Refusal(
                Reason.MASK, f"{self.implementation} attention fuses only on a PagedCache"
            )
        if any(
            mask is not None and mask.dim() == 4 and mask.shape[1] != 1 for mask in self.given_masks
        ):
            return Refusal(Reason.MASK, "the attention mask differs between heads")
        if self.cache is None:
            return None
        if not hasattr(self.cache, "layers"):
            return Refusal(Reason.CACHE, f"a {type(self.cache).__name__} is not a known cache")
        layer = self._layer(weights.layer)
        kind = self.cache.layer_class_to_replicate if layer is None else type(layer)
        if kind not in _IN_PLACE or self.cache.offloading:
            what = "an offloaded cache" if self.cache.offloading else f"a {kind.__name__}"
            return Refusal(Reason.CACHE, f"{what} cannot be written in place: use a PagedCache")
        return None

    def run(
        self, weights: Weights, hidden: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        shape = (self.batch, weights.kv_heads, self.each, weights.head_dim)
        paging = self._by_window.get(weights.window)
        if self.cache is None:
            keys, values = hidden.new_empty(shape), hidden.new_empty(shape)
        else:
            is_static = type(self._layer(weights.layer)) is StaticLayer
            if is_static and self._positions is None:
                filled = self.cache.get_seq_length(weights.layer)
                self._positions = torch.arange(self.each, device=hidden.device) + filled
            room = hidden.new_zeros(()).expand(shape)
            keys, values = compat.update(self.cache, room, weights.layer, self._positions)
        if paging is None:
            paging = self._by_window[weights.window] = self._paging(keys, self._positions, mask)
        cache = keys.transpose(1, 2), values.transpose(1, 2)
        return launch(self.settings, hidden, weights, rope, cache, paging)

    def _paging(self, keys: Tensor, positions: Tensor | None, mask: Tensor | None) -> Paging:
        batch, each, size, device = self.batch, self.each, keys.shape[2], keys.device
        if positions is None:
            positions = torch.arange(size - each, size, device=device)
        if mask is None:
            # Several tokens come with no mask only where they are the first in the cache.
            lengths = _dense_cache.unmasked_lengths(
                batch, each, size if each == 1 else each, True, device
            )
        else:
            mask = _dense_cache.additive_mask(mask[:, 0, :, :size].expand(batch, each, -1))
            lengths = _dense_cache.masked_lengths(mask)
        starts = None if each == 1 else _dense_cache.query_starts(batch, each, device)
        slots = _dense_cache.slots_at(positions, batch, size)
        return Paging(slots, _dense_cache.block_table(batch, device), lengths, starts, mask, 0)
