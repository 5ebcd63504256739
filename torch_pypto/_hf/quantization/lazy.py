"""A module's tensors as transformers takes a file's: it asks for the part that a rank holds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..._ops.weights import LEAST_GROUP
from .readers.files import DTYPES, Stored
from .readers.projections import ALL, Projection

Part = TypeVar("Part", Projection, Stored)
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Lazy:
    """Stands for one of safetensors' slices. `read` takes a slice of each axis."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, read: Callable[..., Tensor]
    ) -> None:
        self.shape, self.dtype, self.read = tuple(shape), dtype, read

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return _NAMES[self.dtype]

    def __getitem__(self, index: Any) -> Tensor:
        index = (ALL,) * len(self.shape) if index is ... else index
        return self.read(*index).to(self.dtype)


def _stack(experts: list[list[Part]], read: Callable[[list[Part]], Tensor]) -> Tensor:
    """Holds one expert beside the result, where `torch.stack` would hold them all."""
    first = read(experts[0])
    stack = first.new_empty(len(experts), *first.shape)
    for index, expert in enumerate(experts):
        stack[index] = read(expert) if index else first
    return stack


def _joined(
    experts: list[list[Part]], read: Callable[[Part, slice, slice], Tensor], *index: slice
) -> Tensor:
    """With two slices, of the only matrix. With three, of the stack."""
    if len(index) == 2:
        return read(experts[0][0], *index)
    chosen, rows, columns = index
    return _stack(
        experts[chosen], lambda parts: torch.cat([read(x, ALL, columns) for x in parts])[rows]
    )


def float_stack(experts: list[list[Stored]]) -> Lazy:
    first = experts[0][0]
    shape = len(experts), len(experts[0]) * first.shape[0], first.shape[1]
    return Lazy(shape, first.dtype, lambda *index: _joined(experts, Stored.read, *index))


class Held(NamedTuple):
    """One weight of a module: for each expert, projections whose rows follow one another."""

    experts: list[list[Projection]]
    is_stack: bool

    @property
    def first(self) -> Projection:
        return self.experts[0][0]

    @property
    def has_order(self) -> bool:
        return any(parts[0].has_order for parts in self.experts)

    @property
    def _rows(self) -> tuple[int, ...]:
        return *[len(self.experts)] * self.is_stack, len(self.experts[0]) * self.first.outputs

    def matrix(self) -> Lazy:
        shape = *self._rows, self.first.inputs
        return Lazy(shape, torch.float32, lambda *x: _joined(self.experts, Projection.matrix, *x))

    def _inputs(self, elements: slice) -> slice:
        """Those that a slice of a row of `values` multiplies."""
        first = self.first
        span = range(0, first.inputs, first.format.per_element)[elements]
        columns = slice(span.start, span.stop)
        if not first.fits(columns) or (self.has_order and span.stop - span.start < first.inputs):
            raise ValueError(
                f"the plan gives a rank inputs {span.start} to {span.stop} of {first.name}, whose "
                f"codes split only at multiples of {LEAST_GROUP}, and not at all with act-order"
            )
        return columns

    def values(self) -> Lazy:
        def read(*index: slice) -> Tensor:
            return _joined(self.experts, Projection.values, *index[:-1], self._inputs(index[-1]))

        form = self.first.format
        assert form.dtype is not None
        return Lazy((*self._rows, self.first.inputs // form.per_element), form.dtype, read)

    def beside(self, *index: slice) -> dict[str, Lazy]:
        """The scale and order of that part of `values`, or of all, by their names' suffixes."""
        first, index = self.first, index or (ALL,) * (2 + self.is_stack)
        columns = self._inputs(index[-1])
        rows = [len(range(size)[part]) for size, part in zip(self._rows, index, strict=False)]
        groups = len(range(first.inputs)[columns]) // first.group(columns)

        def scale(*part: slice) -> Tensor:
            return _joined(self.experts, Projection.scale, *index[:-1], columns)[part]

        def order(*part: slice) -> Tensor:
            if not self.is_stack:
                return first.weight_order()[part]
            return _stack(self.experts[index[0]], lambda parts: parts[0].weight_order())[part]

        zeros = [2] * getattr(first.format, "has_zero", False)
        found = {"_scale": Lazy((*rows, groups, *zeros), first.scales.dtype, scale)}
        if self.has_order:
            found["_order"] = Lazy((*rows[:-1], first.inputs), torch.int32, order)
        return found
