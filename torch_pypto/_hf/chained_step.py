"""A decode step on a PagedCache that can launch all its layers at once."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from .._executors.host_queue import stop_deferring
from .paged_step import PagedStep
from .plan import Layer, Named
from .step import layer_inputs


class ChainedStep(PagedStep):
    """The call of the first layer runs them all. The later calls only hand out the results."""

    _layers: Sequence[Layer] = ()

    def chain(self, layers: list[Layer]) -> None:
        super().chain(layers)
        self._layers = layers

    def begin(self) -> None:
        super().begin()
        self._launched: dict[Layer, tuple[Tensor, Tensor]] = {}  # each one's input and result

    def __call__(self, layer: Layer, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        if self._layers and not self._launched:
            self._launch_all(hidden, kwargs)
        given, result = self._launched.get(layer, (None, hidden))
        if hidden is not given:  # there is no chain, or the decoder has left it
            return super().__call__(layer, hidden, kwargs)
        if layer is self.last:
            stop_deferring()
        return result

    def _launch_all(self, hidden: Tensor, kwargs: dict[str, Any]) -> None:
        layers = self._layers
        rows = hidden.flatten(0, 1).to(layers[0].device)
        with self.lock:
            supplied = [
                self.from_model(layer, *layer_inputs(layer, kwargs))
                | self.from_cache(layer, rows, None)
                for layer in layers
            ]
            results = [out.view_as(hidden) for out in self._run_all(layers, rows, supplied)]
        self._launched = dict(zip(layers, pairwise([hidden, *results]), strict=True))

    def _run_all(
        self, layers: Sequence[Layer], rows: Tensor, supplied: list[Named]
    ) -> Sequence[Tensor]:
        pairs = zip(layers, supplied, strict=True)
        return [rows := layer.run(self.settings, rows, named) for layer, named in pairs]
