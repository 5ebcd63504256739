"""A step's metadata, and the call that runs layers with it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..._runtime import program
from ..._runtime.choice import preferred
from ..._runtime.shared import Shared
from ..cache.layout import LayerLayout
from ..families.layer import Paging, latest_choice
from .plan import Member
from .settings import Settings

_MOST_TOKENS_AT_ONCE = 256  # a list of calls holds every layer's result until it has run


class CacheWriter(Protocol):
    """Where a step's tokens go, in one kind of cache."""

    def open(self, index: int, layout: LayerLayout) -> Sequence[Tensor]:
        """A layer's cache arguments, in the order of its specs."""

    def close(self, index: int) -> None:
        """The layer has written this step's tokens."""

    def abandon(self) -> None:
        """Takes back what was opened and not closed."""


@dataclass
class Step:
    """`pagings` and `shared` have an item for each group of layers.

    `lock` is held while ops have the cache's memory. `slots` has each layer's, where layers count
    their tokens apart. `selected` is the latest indexer's choice, where layers share it.
    """

    pagings: Sequence[Paging]
    shared: Sequence[Shared]
    writer: CacheWriter
    ids: Tensor | None = None
    lock: AbstractContextManager[object] = field(default_factory=nullcontext)
    slots: Sequence[Tensor] | None = None
    selected: Tensor | None = None


def _calls(
    settings: Settings,
    step: Step,
    members: Sequence[Member],
    caches: Sequence[Sequence[Tensor]],
    rows: Tensor,
) -> Tensor:
    calls: list[program.Call] = []
    executor = preferred(settings.executor, rows.device)
    ids, selected = (None if x is None else x.to(rows.device) for x in (step.ids, step.selected))
    for (layer, group, _, _), held in zip(members, caches, strict=True):
        paging, shared = step.pagings[group], step.shared[group]
        if step.slots is not None:
            paging, shared = paging._replace(slots=step.slots[layer.index]), Shared()
        layer.add_calls(calls, rows, executor, paging, shared, held, ids, selected)
    run = program.trace if torch.compiler.is_compiling() else program.run
    results = run(calls, settings.launch)
    if members[0].layer.shares_choice and (chooser := latest_choice(calls)) >= 0:
        step.selected = results[chooser]
    return results[-1]


def _run(settings: Settings, step: Step, members: Sequence[Member], hidden: Tensor) -> Tensor:
    rows, device = hidden.flatten(0, 1), members[0].layer.layout.device
    is_short = type(rows.shape[0]) is int and rows.shape[0] <= _MOST_TOKENS_AT_ONCE
    is_together = is_short and all(member.layer.layout.device == device for member in members)
    parts = [members] if is_together else [[each] for each in members]
    for part in parts:
        rows = rows.to(part[0].layer.layout.device)
        caches = [step.writer.open(layer.index, layer.layout) for layer, _, _, _ in part]
        rows = _calls(settings, step, part, caches, rows)
        for member in part:
            step.writer.close(member.layer.index)
    return rows.view_as(hidden)


def run(settings: Settings, step: Step, members: Sequence[Member], hidden: Tensor) -> Tensor:
    """hidden: [batch, tokens, ...] -> the same, after each of the layers in turn."""
    if torch.compiler.is_compiling():
        return _run(settings, step, members, hidden)
    with step.lock:
        try:
            return _run(settings, step, members, hidden)
        except BaseException:
            step.writer.abandon()
            raise
