"""A step on transformers' own dynamic or static cache, or on none."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from .. import _dense_cache
from .._errors import Reason, Refusal
from . import compat
from .plan import Layer, Named
from .settings import Settings
from .step import Step, cache_arguments

# Their `update` returns the very memory that they keep, so an op can fill it in afterwards.
_IN_PLACE = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer)


class DenseStep(Step):
    def __init__(
        self, settings: Settings, batch: int, each: int, cache: Any, config: Any, mask: Any
    ) -> None:
        super().__init__(settings, batch, each)
        self.cache, self.implementation = cache, config._attn_implementation
        self.given_masks = list(mask.values()) if isinstance(mask, dict) else [mask]
        self._pagings: dict[tuple[int, torch.device], Named] = {}
        self._positions: Tensor | None = None  # of the new tokens in a static cache

    def _layer(self, index: int) -> Any:
        return self.cache.layers[index] if index < len(self.cache.layers) else None

    def declines(self, layer: Layer) -> Refusal | None:
        if len(layer.stores) != 2:
            return Refusal(Reason.CACHE, "this model's layers fuse only on a PagedCache")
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
        held = self._layer(layer.index)
        kind = self.cache.layer_class_to_replicate if held is None else type(held)
        if kind not in _IN_PLACE or self.cache.offloading:
            what = "an offloaded cache" if self.cache.offloading else f"a {kind.__name__}"
            return Refusal(Reason.CACHE, f"{what} cannot be written in place: use a PagedCache")
        return None

    def from_cache(self, layer: Layer, like: Tensor, mask: Tensor | None) -> Named:
        shapes = [(self.batch, each.heads or 1, self.each, each.width) for each in layer.stores]
        if self.cache is None:
            held = [like.new_empty(shape) for shape in shapes]
        else:
            if type(self._layer(layer.index)) is StaticLayer and self._positions is None:
                filled = self.cache.get_seq_length(layer.index)
                self._positions = torch.arange(self.each, device=like.device) + filled
            room = [like.new_zeros(()).expand(shape) for shape in shapes]
            held = compat.update(self.cache, room, layer.index, self._positions)
        if (key := (layer.window, layer.device)) not in self._pagings:
            self._pagings[key] = self._paging(held[0], self._positions, mask)
        pages = [each.transpose(1, 2) for each in held]
        return {**self._pagings[key], **cache_arguments(layer.stores, pages)}

    def _paging(self, keys: Tensor, positions: Tensor | None, mask: Tensor | None) -> Named:
        batch, each, size, device = self.batch, self.each, keys.shape[2], keys.device
        if positions is None:
            positions = torch.arange(size - each, size, device=device)
        if mask is None:
            # Several tokens come with no mask only where they are the first in the cache.
            lengths = _dense_cache.unmasked_lengths(
                batch, each, size if each == 1 else each, True, device
            )
        else:
            mask = _dense_cache.additive_mask(
                mask[:, 0, :, :size].to(device).expand(batch, each, -1)
            )
            lengths = _dense_cache.masked_lengths(mask)
        starts = None if each == 1 else _dense_cache.query_starts(batch, each, device)
        return {
            "slots": _dense_cache.slots_at(positions.to(device), batch, size),
            "block_table": _dense_cache.block_table(batch, device),
            "lengths": lengths,
            "query_starts": starts,
            "mask": mask,
            "window": 0,
        }
