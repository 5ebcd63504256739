"""A decode step on a PagedCache whose layers are replayed from a device graph."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _replay
from .chained_step import ChainedStep
from .plan import Layer, Named

_LEAST_CONTEXT = 1024


class ReplayedStep(ChainedStep):
    _replayer: _replay.Replayer | None = None

    def replay(self, layers: list[Layer], replayer: _replay.Replayer) -> None:
        self.chain(layers)
        self._replayer = replayer
        # Only a step's values may differ between replays, so its sizes go up in powers of two.
        table = self._placement.block_table
        least = max(table.shape[1], _LEAST_CONTEXT // self.cache._pool.page_size)
        spare = (1 << (least - 1).bit_length()) - table.shape[1]
        self._placement = self._placement._replace(block_table=F.pad(table, (0, spare)))

    def _mask(self, window: int, device: torch.device) -> Tensor:
        mask = super()._mask(window, device)
        if self._replayer is None:
            return mask
        context = self._placement.block_table.shape[1] * self.cache._pool.page_size
        return F.pad(mask, (0, context - mask.shape[1]), value=-torch.inf)

    def _run_all(
        self, layers: Sequence[Layer], rows: Tensor, supplied: list[Named]
    ) -> Sequence[Tensor]:
        run_all = super()._run_all
        if self._replayer is None:
            return run_all(layers, rows, supplied)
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
            given = dict(zip(copied, tensors, strict=True))
            own = [{name: given.get(id(x), x) for name, x in named.items()} for named in supplied]
            return [torch.stack(list(run_all(layers, rows, own)))]

        return self._replayer(run, [rows, *copied.values()], tuple(held))[0].unbind()
