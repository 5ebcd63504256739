"""One forward pass of a patched decoder: what its layers share, whatever the cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .. import _dense_cache
from .._errors import Refusal
from .._executors.host_queue import stop_deferring
from .plan import Layer, Named, Store
from .settings import Settings


def cache_arguments(stores: Sequence[Store], tensors: Sequence[Tensor]) -> Named:
    """tensors: [pages, page_size, heads, width]"""
    pairs = zip(stores, tensors, strict=True)
    return {store.name: each if store.heads else each[:, :, 0] for store, each in pairs}


def layer_inputs(layer: Layer, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor | None]:
    """RoPE's tables and the token ids, from what the decoder gives the layer."""
    tables = kwargs["position_embeddings"]
    cos, sin = tables if layer.rope is None else tables[layer.rope]
    return cos, sin, kwargs.get("input_ids")


class Step(ABC):
    """Subclasses find each layer's cache and paging in one kind of transformers cache."""

    # Held while queued ops refer to the cache's memory.
    lock: AbstractContextManager[object] = nullcontext()
    # The layer after which queued ops must run, if any are queued.
    last: Layer | None = None

    def __init__(self, settings: Settings, batch: int, each: int) -> None:
        self.settings, self.batch, self.each = settings, batch, each
        self._tables: dict[tuple[str | None, torch.device], tuple[Tensor, Named]] = {}

    def declines(self, layer: Layer) -> Refusal | None:
        return None

    def begin(self) -> None:  # noqa: B027
        """Before the first layer."""

    def chain(self, layers: list[Layer]) -> None:
        """Says that each of `layers` is called with the result of the one before."""
        self.last = layers[-1]

    def end(self, completed: bool) -> None:  # noqa: B027
        """After the last layer, or after an error."""

    def __call__(self, layer: Layer, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        """hidden: [batch, each, ...]. `kwargs` are the layer's."""
        supplied = self.from_model(layer, *layer_inputs(layer, kwargs))
        return self.run(layer, hidden, supplied, kwargs["attention_mask"])

    def from_model(self, layer: Layer, cos: Tensor, sin: Tensor, ids: Tensor | None) -> Named:
        """The arguments that do not depend on the cache."""
        known = self._tables.get((layer.rope, layer.device))
        if known is None or known[0] is not cos:
            tables = [_dense_cache.rope_table(x, self.batch).to(layer.device) for x in (cos, sin)]
            known = cos, {"cos": tables[0], "sin": tables[1]}
            self._tables[layer.rope, layer.device] = known
        if layer.expert_table is None:
            return known[1]
        if ids is None:
            raise ValueError("this model chooses experts by token id, and so needs input_ids")
        return {**known[1], "chosen": layer.expert_table[ids.to(layer.device).flatten()]}

    def run(self, layer: Layer, hidden: Tensor, supplied: Named, mask: Tensor | None) -> Tensor:
        rows = hidden.flatten(0, 1)
        if rows.device != layer.device:
            rows = rows.to(layer.device)
        out = self.launch(layer, rows, supplied, mask).view_as(hidden)
        if layer is self.last:
            stop_deferring()
        return out

    def launch(self, layer: Layer, rows: Tensor, supplied: Named, mask: Tensor | None) -> Tensor:
        return layer.run(self.settings, rows, {**supplied, **self.from_cache(layer, rows, mask)})

    @abstractmethod
    def from_cache(self, layer: Layer, like: Tensor, mask: Tensor | None) -> Named:
        """The layer's caches, and the arguments that say where tokens are."""
