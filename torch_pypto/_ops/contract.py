"""An op's contract: its arguments in order, its result, and its definition."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .operands import SPECS, TYPES, Kind, Operands, Spec

Arguments = tuple[Any, ...]
Sizes = Mapping[str, int]

_SCALARS = {float: "float", float | None: "float?", int: "int", bool: "bool", str: "str"}


@dataclass(frozen=True, eq=False)
class Contract:
    """A released schema only grows at the end of `optional`, so that old calls keep working."""

    name: str
    required: str
    optional: str
    result: Spec
    reference: Callable[[Operands], Tensor]
    # Raise where sizes and scalars do not fit together, and add the sizes that follow from them.
    relations: tuple[Callable[[Operands, dict[str, int]], None], ...] = ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.required.split(), *self.optional.split())

    @cached_property
    def defaults(self) -> Arguments:
        return tuple(getattr(Operands, name, None) for name in self.names)

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The arguments that the op writes in place, if they are given."""
        caches = [name for name in self.names if name in SPECS and SPECS[name].alias]
        return tuple(caches) if "slots" in self.names else ()

    @property
    def schema(self) -> str:
        return f"{self.name}({', '.join(map(self._declare, self.names))}) -> Tensor"

    @property
    def op(self) -> torch._ops.OpOverload:
        return getattr(torch.ops.pypto, self.name).default

    def bind(self, args: Arguments) -> Operands:
        """Names positional arguments, of which trailing defaults may be left out."""
        return Operands(**dict(zip(self.names, args, strict=False)))

    def positional(self, named: Mapping[str, Any]) -> Arguments:
        """The opposite of `bind`. Names that the op does not take are ignored."""
        return tuple(map(named.get, self.names, self.defaults))

    def result_type(self, call: Operands, sizes: Sizes) -> tuple[list[int], torch.dtype]:
        like: Tensor = getattr(call, self.names[0])
        dtypes = {Kind.FLOAT32: torch.float32, Kind.INDEX: torch.int32}
        dtype = dtypes.get(self.result.kind, like.dtype)
        return [sizes[axis] for axis in self.result.axes.split()], dtype

    def _declare(self, name: str) -> str:
        is_required = name in self.required.split()
        if name in SPECS:
            kind = f"Tensor({SPECS[name].alias}!)" if name in self.written else "Tensor"
            return f"{kind} {name}" if is_required else f"{kind}? {name}=None"
        declared = f"{_SCALARS[TYPES[name]]} {name}"
        return declared if is_required else f"{declared}={getattr(Operands, name)!r}"
