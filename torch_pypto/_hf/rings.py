"""The caches that keep only a sequence's latest tokens, and the paging of compressed entries.

A ring is a few pages that its block table repeats. The ops know nothing of that.
"""

import torch
from torch import Tensor

from .. import _sharing
from .plan import Layer, Named
from .sequences import RING_SLACK, Placement, Rings, Sequences

_PAGE = 64


def _capacity(tokens: int) -> int:
    return -(-tokens // _PAGE) * _PAGE


def _moved(ring: Tensor, ends: list[int], count: int, capacity: int) -> Tensor:
    """A ring of another capacity, with the `count` positions before each sequence's end."""
    positions = torch.tensor(ends, device="cpu")[:, None] + torch.arange(-count, 0, device="cpu")
    positions = _sharing.upload(positions, ring.device)
    rows = torch.arange(len(ring), device=ring.device)[:, None]
    with torch.inference_mode(False):  # it may outlive the mode
        other = ring.new_empty(len(ring), capacity, ring.shape[2])
    other[rows, positions % capacity] = ring[rows, positions % ring.shape[1]]
    return other


class RingStep:
    """A short step writes to the rings' slack. A long one works on copies with room for it all.

    Either way, a step that does not complete leaves all that the sequences need.
    """

    def __init__(self, sequences: Sequences, placement: Placement) -> None:
        self._sequences, self._placement = sequences, placement
        self._is_long = placement.each > RING_SLACK
        self._shared: dict[object, Named] = {}
        self.after: Rings = dict(sequences.rings)
        if not self._is_long:
            sequences.peak = max(sequences.peak, sequences.columns + placement.each)

    def arguments(self, layer: Layer, paging: Named, like: Tensor) -> Named:
        """In place of and beside `paging`, which is that of the pool's pages."""
        stores, placed = [store for store in layer.stores if store.history], self._placement
        history = stores[0].history
        capacity = _capacity(history + max(placed.each, RING_SLACK))
        if (rings := self.after.get(layer.index)) is None:
            with torch.inference_mode(False):
                rings = [like.new_empty(placed.batch, capacity, store.width) for store in stores]
        elif self._is_long:
            rings = [_moved(ring, self._sequences.totals, history, capacity) for ring in rings]
        self.after[layer.index] = rings
        rate = layer.stores[-1].rate if layer.entry_rope is not None else 0
        if (key := (capacity, rate, layer.window, layer.device)) not in self._shared:
            self._shared[key] = self._paging(capacity, layer.device)
            self._shared[key] |= self._pooling(layer, paging | self._shared[key], paging, like)
        pairs = zip(stores, rings, strict=True)
        return self._shared[key] | {s.name: ring.view(-1, _PAGE, s.width) for s, ring in pairs}

    def finish(self, layer: Layer) -> None:
        if self._is_long:
            capacity = _capacity(layer.stores[0].history + RING_SLACK)
            ends, rings = self._placement.totals, self.after[layer.index]
            self.after[layer.index] = [_moved(ring, ends, capacity, capacity) for ring in rings]

    def _paging(self, capacity: int, device: torch.device) -> Named:
        placed, pages = self._placement, capacity // _PAGE
        context = placed.block_table.shape[1] * self._sequences.pool.page_size
        rows = torch.arange(placed.batch, dtype=torch.int32, device="cpu")[:, None]
        columns = torch.arange(_capacity(context) // _PAGE, dtype=torch.int32, device="cpu")
        slots = rows * capacity + (placed.lengths.view(placed.batch, -1) - 1) % capacity
        return {
            "slots": _sharing.upload(slots.flatten().where(placed.slots >= 0, -1), device),
            "block_table": _sharing.upload(rows * pages + columns % pages, device),
        }

    def _pooling(self, layer: Layer, ring: Named, pool: Named, like: Tensor) -> Named:
        if layer.entry_rope is None:
            return {}
        placed = self._placement
        counts = _sharing.upload(placed.lengths.where(placed.slots >= 0, 0), layer.device)
        starts = (counts - layer.stores[-1].rate).clamp(min=0)
        cos, sin = layer.entry_rope(like, position_ids=starts[None], layer_type=layer.rope)
        return {
            "counts": counts,
            "entry_cos": cos[0].float(),
            "entry_sin": sin[0].float(),
            "entry_table": pool["block_table"],
            "state_table": ring["block_table"],
            "state_lengths": ring["lengths"],
        }
