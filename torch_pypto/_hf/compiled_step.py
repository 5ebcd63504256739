"""A step on a PagedCache under torch.compile.

Taking pages depends on values and replaces tensors, neither of which a graph can hold. So the graph
calls private ops that find the cache and the decoder by their handles, and run a PagedStep.
"""

from typing import Any

import torch
from torch import Tensor

from . import handles
from .cache import PagedCache
from .paged_step import PagedStep
from .plan import Layer
from .settings import Settings
from .step import layer_inputs


def _begin(cache: Tensor, decoder: Tensor, mask: Tensor | None, batch: int, each: int) -> Tensor:
    step = PagedStep(handles.find(decoder).settings, batch, each, handles.find(cache), mask)
    step.begin()
    return step.counts().clone()


def _layer(
    cache: Tensor,
    decoder: Tensor,
    index: int,
    hidden: Tensor,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None,
) -> Tensor:
    step = handles.find(cache)._step
    layer = handles.find(decoder).layer_for(step, index, hidden.dtype)
    return step.run(layer, hidden, step.from_model(layer, cos, sin, ids), None)


def _end(cache: Tensor) -> None:
    handles.find(cache)._step.end(True)


_FAKES: dict[Any, Any] = {
    _begin: lambda cache, decoder, mask, *shape: cache.new_empty(shape, dtype=torch.int32),
    _layer: lambda cache, decoder, index, hidden, *rest: hidden.new_empty(hidden.shape),
    _end: lambda cache: None,
}
# Each is declared to write the cache's handle, which keeps them in order and in the graph.
_library = torch.library.Library("_torch_pypto", "FRAGMENT")
for _function, _fake in _FAKES.items():
    _name = f"paged{_function.__name__}"
    _library.define(_name + torch.library.infer_schema(_function, mutates_args=["cache"]))
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"_torch_pypto::{_name}", _fake, lib=_library)


class CompiledStep(PagedStep):
    def __init__(
        self,
        settings: Settings,
        batch: int,
        each: int,
        cache: PagedCache,
        mask: Tensor | None,
        decoder: Tensor,
    ) -> None:
        super().__init__(settings, batch, each, cache, mask)
        self.handles = cache._handle, decoder

    def begin(self) -> None:
        ops = torch.ops._torch_pypto
        self._counts = ops.paged_begin(*self.handles, self.mask, self.batch, self.each)

    def upload_counts(self, device: torch.device) -> Tensor:
        return self._counts.to(device)

    def end(self, completed: bool) -> None:
        if completed:
            torch.ops._torch_pypto.paged_end(self.cache._handle)

    def __call__(self, layer: Layer, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        inputs = layer_inputs(layer, kwargs)
        return torch.ops._torch_pypto.paged_layer(*self.handles, layer.index, hidden, *inputs)
