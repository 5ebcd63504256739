"""The room that a step has in a PagedCache, until it counts or is given up."""

import torch
from torch import Tensor

from . import rings
from .layout import LayerLayout
from .sequences import RING_SLACK, Placement, Rings, Sequences


class Reservation:
    """A short step writes to the rings' slack. A long one works on copies with room for it all.

    Either way, a step that does not complete leaves all that the sequences need.
    """

    def __init__(self, sequences: Sequences, placement: Placement) -> None:
        self.sequences, self.placement = sequences, placement
        self.rings: Rings = dict(sequences.rings)
        self.written: set[int] = set()
        self._is_long = placement.tokens > RING_SLACK
        if not self._is_long:
            sequences.peak = max(sequences.peak, sequences.columns + placement.tokens)

    def open(self, index: int, layout: LayerLayout) -> list[Tensor]:
        """A layer's cache arguments, in the order of its specs."""
        paged = self.sequences.pool.pages(index)
        if layout.states or layout.specs[0].heads:
            return paged
        pages, held = iter(paged), iter(self._rings(index) if layout.window else ())
        tensors = []
        for spec in layout.specs:
            if spec.history:
                tensors.append(next(held).view(-1, rings.PAGE, spec.width))
            else:
                tensors.append(next(pages)[:, :, 0])
        return tensors

    def close(self, index: int) -> None:
        """The layer has written this step's tokens."""
        if self._is_long and index in self.rings:
            size = rings.capacity(self.sequences.pool.layout[index].rings[0].history)
            ends = self.placement.totals
            self.rings[index] = [rings.latest(each, ends, size, size) for each in self.rings[index]]
        self.written.add(index)

    def abandon(self) -> None:
        """Nothing counts until the step is committed."""

    def _rings(self, index: int) -> list[Tensor]:
        layer, placed = self.sequences.pool.layout[index], self.placement
        history = layer.rings[0].history
        size = rings.capacity(history, placed.tokens)
        if (held := self.rings.get(index)) is None:
            with torch.inference_mode(False):  # they may outlive the mode
                like = torch.empty(0, dtype=layer.dtype, device=layer.device)
                held = [like.new_zeros(placed.batch, size, spec.width) for spec in layer.rings]
        elif self._is_long:
            held = [rings.latest(each, self.sequences.totals, history, size) for each in held]
        self.rings[index] = held
        return held
