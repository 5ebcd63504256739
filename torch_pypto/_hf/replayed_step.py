"""A decode step on a PagedCache whose layers are replayed from a device graph."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _replay
from .paged_step import PagedStep
from .plan import Layer
from .step import layer_inputs

_LEAST_CONTEXT = 1024


class ReplayedStep(PagedStep):
    """The call of the first layer runs them all. The later calls only hand out the results."""

    _layers: list[Layer] | None = None

    def chain(self, layers: list[Layer], replayer: _replay.Replayer) -> None:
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

    def __call__(self, layer: Layer, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        if self._layers is None:
            return super().__call__(layer, hidden, kwargs)
        if layer is self._layers[0]:
            with self.lock:
                results = self._run_all(self._layers, hidden.flatten(0, 1), kwargs)
            self._results = list(results.unbind())
        return self._results.pop(0).view_as(hidden)

    def _run_all(self, layers: list[Layer], rows: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """[layers, tokens, ...]"""
        supplied = [
            self.from_model(layer, *layer_inputs(layer, kwargs))
            | self.from_cache(layer, rows, None)
            for layer in layers
        ]
        # A graph keeps the addresses of weights and caches. The other tensors are copied into it.
        copied: dict[int, Tensor] = {}
        held: list[object] = []
        for layer, named in zip(layers, supplied, strict=True):
            held += layer.held()
            for name, value in named.items():
                if isinstance(value, Tensor) and not name.endswith("_cache"):
                    copied[id(value)] = value
                else:
                    held.append(value)

        def run(rows: Tensor, *tensors: Tensor) -> list[Tensor]:
            given, results = dict(zip(copied, tensors, strict=True)), []
            for layer, named in zip(layers, supplied, strict=True):
                own = {name: given.get(id(value), value) for name, value in named.items()}
                results.append(rows := layer.run(self.settings, rows, own))
            return [torch.stack(results)]

        return self._replayer(run, [rows, *copied.values()], tuple(held))[0]
