"""A step on a PagedCache under torch.compile.

Taking pages depends on values and replaces tensors, neither of which a graph can hold. So the graph
calls private ops that find the cache by its handle and run a PagedStep on it.
"""

from functools import cache

import torch
from torch import Tensor

from .cache import from_handle
from .layers import Weights
from .paged_step import PagedStep
from .settings import Settings

# A graph cannot carry a model's Settings, so compiled models that agree share them.
_settings = cache(Settings)


def _begin(
    handle: Tensor, mask: Tensor | None, batch: int, each: int, executor: str, strict: bool
) -> None:
    PagedStep(_settings(executor, strict), batch, each, from_handle(handle), mask).begin()


def _layer(
    handle: Tensor,
    hidden: Tensor,
    cos: Tensor,
    sin: Tensor,
    required: list[Tensor],
    optional: list[Tensor | None],
    int8: list[Tensor | None],
    eps: float,
    qk_eps: float,
    scale: float,
    sizes: list[int],
) -> Tensor:
    weights = Weights(required, optional, int8, eps, qk_eps, scale, *sizes)
    return from_handle(handle)._step.run(weights, hidden, (cos, sin), None)


def _end(handle: Tensor) -> None:
    from_handle(handle)._step.end(True)


# Each is declared to write the handle, which keeps them in order and in the graph.
_library = torch.library.Library("_torch_pypto", "DEF")
for _function in (_begin, _layer, _end):
    _name = f"paged{_function.__name__}"
    _library.define(_name + torch.library.infer_schema(_function, mutates_args=["handle"]))
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"_torch_pypto::{_name}",
        (lambda _, hidden, *rest: hidden.new_empty(hidden.shape))
        if _function is _layer
        else (lambda *_: None),
        lib=_library,
    )


class CompiledStep(PagedStep):
    def begin(self) -> None:
        torch.ops._torch_pypto.paged_begin(
            self.cache._handle,
            self.mask,
            self.batch,
            self.each,
            self.settings.executor,
            self.settings.strict,
        )

    def end(self, completed: bool) -> None:
        if completed:
            torch.ops._torch_pypto.paged_end(self.cache._handle)

    def run(
        self, weights: Weights, hidden: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        return torch.ops._torch_pypto.paged_layer(
            self.cache._handle, hidden, *rope, *weights[:6], list(weights[6:])
        )
