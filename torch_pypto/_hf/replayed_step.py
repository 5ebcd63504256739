"""A decode step on a PagedCache whose layers are replayed from a device graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _replay
from .layers import Weights
from .paged_step import PagedStep
from .step import Paging, launch

_LEAST_CONTEXT = 1024


class ReplayedStep(PagedStep):
    """The call of the first layer runs them all. The later calls only hand out the results."""

    _layers: list[Weights] | None = None

    def chain(self, layers: list[Weights], replayer: _replay.Replayer) -> None:
        """Says that each of `layers` is called with the result of the one before."""
        self._layers, self._replayer = layers, replayer
        self._results: list[Tensor] = []
        # Only a step's values may differ between replays, so its sizes go up in powers of two.
        table = self._placement.block_table
        least = max(table.shape[1], _LEAST_CONTEXT // self.cache._pool.page_size)
        spare = (1 << (least - 1).bit_length()) - table.shape[1]
        self._placement = self._placement._replace(block_table=F.pad(table, (0, spare)))

    def _mask(self, window: int, device: torch.device) -> Tensor:
        mask = super()._mask(window, device)
        if self._layers is None:
            return mask
        context = self._placement.block_table.shape[1] * self.cache._pool.page_size
        return F.pad(mask, (0, context - mask.shape[1]), value=-torch.inf)

    def run(
        self, weights: Weights, hidden: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        if self._layers is None:
            return super().run(weights, hidden, rope, mask)
        if weights is self._layers[0]:
            with self.lock:
                self._results = list(self._run_all(self._layers, hidden, rope).unbind())
        return self._results.pop(0)

    def _run_all(
        self, layers: list[Weights], hidden: Tensor, rope: tuple[Tensor, Tensor]
    ) -> Tensor:
        """[layers, tokens, hidden]"""
        pages = [self._pages(weights, hidden) for weights in layers]
        windows = dict.fromkeys(weights.window for weights in layers)
        pagings = {window: self._paging(window, hidden.device) for window in windows}
        indices = [each for paging in pagings.values() for each in paging if torch.is_tensor(each)]
        held: list[object] = []
        for paging in pagings.values():
            held += paging.mask is None, paging.window
        for weights, cache in zip(layers, pages, strict=True):
            held += (*weights.required, *weights.optional, *weights.int8, *weights[3:], *cache)

        def run(hidden: Tensor, cos: Tensor, sin: Tensor, *indices: Tensor) -> list[Tensor]:
            given, results = iter(indices), []
            by_window = {
                window: Paging._make(next(given) if torch.is_tensor(x) else x for x in paging)
                for window, paging in pagings.items()
            }
            for weights, cache in zip(layers, pages, strict=True):
                paging = by_window[weights.window]
                hidden = launch(self.settings, hidden, weights, (cos, sin), cache, paging)
                results.append(hidden)
            return [torch.stack(results)]

        return self._replayer(run, [hidden, *rope, *indices], tuple(held))[0]
