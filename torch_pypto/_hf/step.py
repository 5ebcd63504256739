"""One forward pass of a patched decoder: what its layers share, whatever the cache."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _dense_cache
from .._errors import Refusal
from .._executors.host_queue import flush
from .layers import Weights
from .settings import Settings


class Paging(NamedTuple):
    """The ops' arguments that say where tokens are. `query_starts` is None in a decode step."""

    slots: Tensor
    block_table: Tensor
    lengths: Tensor
    query_starts: Tensor | None
    mask: Tensor | None
    window: int


def launch(
    settings: Settings,
    hidden: Tensor,
    weights: Weights,
    rope: tuple[Tensor, Tensor],
    cache: tuple[Tensor, Tensor],
    paging: Paging,
) -> Tensor:
    """hidden: [tokens, hidden]"""
    head = (hidden, *weights.required, *rope, *cache, *paging[:3])
    tail = (
        paging.mask,
        *weights.optional,
        weights.eps,
        weights.qk_eps,
        weights.scale,
        paging.window,
        False,
    )
    if paging.query_starts is None:
        return settings.call(torch.ops.pypto.decode_layer.default, *head, *tail, after=weights.int8)
    prefill = torch.ops.pypto.prefill_layer.default
    return settings.call(prefill, *head, paging.query_starts, *tail, after=weights.int8)


class Step(ABC):
    """Subclasses find each layer's cache and paging in one kind of transformers cache."""

    # Whether fused layers read the mask that transformers builds.
    needs_mask = True
    # Held while queued ops refer to the cache's memory.
    lock: AbstractContextManager[object] = nullcontext()
    # The layer after which queued ops must run, if any are queued.
    last: Weights | None = None

    def __init__(self, settings: Settings, batch: int, each: int) -> None:
        self.settings, self.batch, self.each = settings, batch, each
        self._source: Tensor | None = None
        self._rope: tuple[Tensor, Tensor]

    def declines(self, weights: Weights) -> Refusal | None:
        return None

    def begin(self) -> None:  # noqa: B027
        """Before the first layer."""

    def end(self, completed: bool) -> None:  # noqa: B027
        """After the last layer, or after an error."""

    def __call__(
        self, weights: Weights, hidden: Tensor, tables: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        """hidden: [batch, each, hidden]"""
        if tables[0] is not self._source:
            cos, sin = (_dense_cache.rope_table(table, self.batch) for table in tables)
            self._source, self._rope = tables[0], (cos, sin)
        out = self.run(weights, hidden.flatten(0, 1), self._rope, mask).view_as(hidden)
        if weights is self.last:
            flush()
        return out

    @abstractmethod
    def run(
        self, weights: Weights, hidden: Tensor, rope: tuple[Tensor, Tensor], mask: Tensor | None
    ) -> Tensor:
        """hidden: [tokens, hidden]"""
