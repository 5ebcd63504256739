"""A decoder layer as calls of fused ops: all their arguments but those that a step supplies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._contracts.compressed import POOL_PAGING
from .._contracts.contract import Contract
from .._contracts.dense import DECODE_LAYER, PREFILL_LAYER
from .._ops import OPS, launch
from .settings import Settings

Named = dict[str, Any]

_FROM_STEP = (
    "hidden streams query attended cos sin slots block_table lengths query_starts mask window "
    f"chosen {POOL_PAGING}"
)


class Store(NamedTuple):
    """A cache argument: what it keeps for every `rate` tokens.

    With a `history`, only that many of the latest tokens are needed, and it lies in a ring.
    """

    name: str
    heads: int | None  # None if the argument has no such axis
    width: int
    rate: int = 1
    history: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.heads or 1, self.width


class Stage(NamedTuple):
    """`result` is the argument that later stages know its result as. `group` sums it over ranks."""

    contract: Contract
    named: Named
    result: str = "hidden"
    group: Any = None


class _Call:
    def __init__(self, stage: Stage, stores: Sequence[Store], is_packed: bool) -> None:
        contract = PREFILL_LAYER if is_packed and stage.contract is DECODE_LAYER else stage.contract
        self.name = contract.name
        self.op: Callable[..., Any] = contract.op
        self.result, self.group = stage.result, stage.group
        supplied = [*_FROM_STEP.split(), *(store.name for store in stores)]
        self.holes = [(i, name) for i, name in enumerate(contract.names) if name in supplied]
        self.executor_at = contract.names.index("executor")
        self.args = list(contract.positional(stage.named))
        while self.args[-1] is None and len(self.args) > self.holes[-1][0] + 1:
            self.args.pop()  # each argument costs time at every call

    def __call__(self, settings: Settings, values: Named) -> Tensor:
        args = self.args.copy()
        for i, name in self.holes:
            args[i] = values.get(name)
        out = self._launch(settings, args)
        if self.group is not None:
            dist.all_reduce(out, group=self.group)
        return out if out.dtype is args[0].dtype else out.to(args[0].dtype)

    def _launch(self, settings: Settings, args: list[Any]) -> Tensor:
        at, op = self.executor_at, self.op
        if not torch.compiler.is_compiling():
            if settings.executor in ("auto", "cpu") and type(args[0]) is Tensor:
                args[at] = "cpu"
                if (out := OPS[self.name].queue(tuple(args))) is not None:
                    return out
            op = partial(launch, self.name)
        return settings.call(op, *args[:at], after=args[at + 1 :])


@dataclass(eq=False)
class Layer:
    """Holds the layer's own weights, and no copies."""

    index: int
    stages: list[Stage]
    stores: list[Store]
    device: Any
    window: int = 0
    rope: str | None = None  # which of the model's RoPE tables it takes, if there are several
    entry_rope: Any = None  # the module that gives RoPE's tables for compressed entries
    expert_table: Tensor | None = None  # each token id's experts

    def __post_init__(self) -> None:
        self.paged = [store for store in self.stores if not store.history]
        self._calls: dict[bool, list[_Call]] = {}

    @property
    def is_split(self) -> bool:
        return any(stage.group is not None for stage in self.stages)

    def held(self) -> list[Any]:
        """The tensors and scalars that its calls are given at every step."""
        return [value for stage in self.stages for value in stage.named.values()]

    def run(self, settings: Settings, hidden: Tensor, supplied: Mapping[str, Any]) -> Tensor:
        """hidden: [tokens, ...]"""
        is_packed = supplied.get("query_starts") is not None
        if is_packed not in self._calls:
            self._calls[is_packed] = [_Call(each, self.stores, is_packed) for each in self.stages]
        values = {**supplied, "hidden": hidden, "streams": hidden}
        for call in self._calls[is_packed]:
            hidden = values[call.result] = call(settings, values)
        return hidden
