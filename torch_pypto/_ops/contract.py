"""An op's contract: its arguments in order, its result, and its definition."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_type_hints

import torch
from torch import Tensor

from . import adapters
from .operands import PROJECTION_OF, SPECS, Kind, Operands, Spec
from .weights import ADAPTER_SUFFIXES

Arguments = tuple[Any, ...]
Sizes = Mapping[str, int]

_TYPES = get_type_hints(Operands)
_SCALARS = {float: "float", float | None: "float?", int: "int", bool: "bool", str: "str"}
_OF_ADAPTERS = {"adapters": "Tensor[]? adapters=None", "adapted": "str? adapted=None"}


@dataclass(frozen=True, eq=False)
class Contract:
    """A released schema only grows at the end of `later`, so that old calls keep working."""

    name: str
    required: str
    optional: str
    result: Spec
    reference: Callable[[Operands], Tensor]
    # Raise where sizes and scalars do not fit together, and add the sizes that follow from them.
    relations: tuple[Callable[[Operands, dict[str, int]], None], ...] = ()
    # Whether it holds the start of a decoder layer, and its end.
    starts_layer: bool = False
    ends_layer: bool = False
    # How many of its projections in a row take an input that it has computed, up to two.
    chained: int = 2
    # PyTorch allows a schema 64 arguments, so not every op has room for its weights' `order`.
    takes_orders: bool = True
    # Optional arguments that follow those for the weights' formats.
    later: str = ""

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A weight that may have a scale may be in any format, whose other tensors follow."""
        listed = (*self.required.split(), *self.optional.split())
        weights = [PROJECTION_OF[name] for name in listed if name.endswith("_weight_scale")]
        ends = "_weight_format", *["_weight_order"] * self.takes_orders
        return *listed, *(weight + end for end in ends for weight in weights), *self.later.split()

    @cached_property
    def adaptable(self) -> tuple[str, ...]:
        """The projections that may have an adapter."""
        own = [PROJECTION_OF[name] for name in self.names if name.endswith("_weight")]
        return tuple(x for x in own if x not in adapters.NEVER_ADAPTED and "adapters" in self.names)

    @cached_property
    def taken(self) -> frozenset[str]:
        """What it takes of the names that `Operands` keeps."""
        parts = (name + suffix for name in self.adaptable for suffix in ADAPTER_SUFFIXES)
        return frozenset((*self.names, *parts))

    @cached_property
    def defaults(self) -> Arguments:
        return tuple(getattr(Operands, name) for name in self.names)

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The arguments that the op writes in place, if they are given."""
        caches = [name for name in self.names if name in SPECS and SPECS[name].alias]
        return tuple(caches) if {"slots", "states_to"} & {*self.names} else ()

    @property
    def schema(self) -> str:
        return f"{self.name}({', '.join(map(self._declare, self.names))}) -> Tensor"

    @property
    def op(self) -> torch._ops.OpOverload:
        return getattr(torch.ops.pypto, self.name).default

    def bind(self, args: Arguments) -> Operands:
        """Names positional arguments, of which trailing defaults may be left out."""
        call: Operands = Operands.of(zip(self.names, args, strict=False))
        if call.adapters or call.adapted:
            given = adapters.unpack(call.adapters or (), call.adapted or "", self.adaptable)
            call.adapters = call.adapted = None
            for name, adapter in given.items():
                vars(call).update(adapter.arguments(name))
        return call

    def positional(self, call: Operands[Any]) -> Arguments:
        """The opposite of `bind`. What the op does not take is left out."""
        given = {
            x: each for x, each in call.given_adapters().items() if f"{x}_weight" in self.names
        }
        for name in given.keys() - self.adaptable:
            raise ValueError(f"{self.name} takes no adapter on {name}")
        named = vars(call) | adapters.pack(given) if given else vars(call)
        return tuple(map(named.get, self.names, self.defaults))

    def take(self, call: Operands) -> Operands:
        """This op's arguments among these, in its order."""
        return self.bind(self.positional(call))

    def result_type(self, call: Operands, sizes: Sizes) -> tuple[list[int], torch.dtype]:
        dtypes = {Kind.FLOAT32: torch.float32, Kind.INDEX: torch.int32}
        dtype = dtypes.get(self.result.kind, call.dtype())
        return [sizes[axis] for axis in self.result.axes.split()], dtype

    def _declare(self, name: str) -> str:
        is_required = name in self.required.split()
        if name in _OF_ADAPTERS:
            return _OF_ADAPTERS[name]
        if name in SPECS:
            kind = f"Tensor({SPECS[name].alias}!)" if name in self.written else "Tensor"
            return f"{kind} {name}" if is_required else f"{kind}? {name}=None"
        if name in PROJECTION_OF:
            return f"str? {name}=None"
        declared = f"{_SCALARS[_TYPES[name]]} {name}"
        return declared if is_required else f"{declared}={getattr(Operands, name)!r}"
