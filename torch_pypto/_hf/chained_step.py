"""A decode step on a PagedCache that can launch all its layers at once."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._executors.host_queue import stop_deferring
from .paged_step import PagedStep
from .plan import Layer, Named
from .step import layer_inputs


class ChainedStep(PagedStep):
    """The call of the first layer runs them all. The later calls only hand out the results."""

    _layers: list[Layer] | None = None

    def chain(self, layers: list[Layer]) -> None:
        super().chain(layers)
        self._layers = layers

    def __call__(self, layer: Layer, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        if (layers := self._layers) is None:
            return super().__call__(layer, hidden, kwargs)
        if layer is layers[0]:
            rows = hidden.flatten(0, 1).to(layer.device)
            with self.lock:
                supplied = [
                    self.from_model(each, *layer_inputs(each, kwargs))
                    | self.from_cache(each, rows, None)
                    for each in layers
                ]
                results = self._run_all(layers, rows, supplied)
            self._results = iter([result.view_as(hidden) for result in results])
        if layer is self.last:
            stop_deferring()
        return next(self._results)

    def _run_all(
        self, layers: list[Layer], rows: Tensor, supplied: list[Named]
    ) -> Sequence[Tensor]:
        pairs = zip(layers, supplied, strict=True)
        return [rows := layer.run(self.settings, rows, named) for layer, named in pairs]
