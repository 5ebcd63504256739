"""Weights in any format, and products with them."""

from importlib import import_module
from typing import NamedTuple

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_INT32, CastMode, DataType, Tensor

from .. import formats
from . import grouped, tiles
from .adapters import Adapter, adapted
from .grouped.codes import Codes
from .matrices import split_k
from .rowwise import plus, round_like, widen
from .tensors import Scalar

_LEAST_SCALE = 1e-30  # of an all-zero row


class Weight(NamedTuple):
    format: str
    quantizes_inputs: bool
    dtype: DataType  # the model's, which inputs are otherwise rounded to
    values: Tensor  # [outputs, inputs]
    scale: Tensor | None  # [n, outputs]
    bias: Tensor | None  # [1, outputs]
    adapter: Adapter | None = None
    codes: Codes | None = None  # of a format with groups, in place of `values` and `scale`

    @property
    def outputs(self) -> int:
        return self.values.shape[0] if self.codes is None else self.codes.outputs

    @property
    def inputs(self) -> int:
        return self.values.shape[1] if self.codes is None else self.codes.inputs

    def part(self, first: Scalar, count: int, computed: bool = False) -> "Weight":
        """For `count` outputs from `first`, which a task may have `computed`.

        Unless told, PyPTO derives a view's valid shape from its address, and then evaluates that in
        later tasks, which cannot read a computed scalar.
        """

        def view(x: Tensor, shape: list[int], corner: list[Scalar]) -> Tensor:
            return pypto.view(x, shape, corner, valid_shape=shape if computed else None)

        if (adapter := self.adapter) is not None:
            rows = view(adapter.b, [count, adapter.b.shape[1]], [first, 0])
            plain = self._replace(adapter=None).part(first, count, computed)
            return plain._replace(adapter=adapter._replace(b=rows))
        bias, scale = (
            None if x is None else view(x, [x.shape[0], count], [0, first])
            for x in (self.bias, self.scale)
        )
        if self.codes is not None:
            return self._replace(codes=self.codes._replace(first=first, outputs=count), bias=bias)
        values = view(self.values, [count, self.values.shape[1]], [first, 0])
        return self._replace(values=values, scale=scale, bias=bias)


class Quantized(NamedTuple):
    codes: Tensor  # int8 [rows, in]
    scale: Tensor  # fp32 [rows, 1]


def _quantize(x: Tensor) -> Quantized:
    """x: fp32 [rows, in]"""
    peak = pypto.amax(pypto.abs(x), dim=-1, keepdim=True)
    scale = pypto.maximum(peak / 127.0, _LEAST_SCALE)
    # No cast leads from fp32 to int8. Rounding comes first, so that fp16 holds every value exactly.
    whole = pypto.cast(pypto.cast(x / scale, DT_INT32, CastMode.CAST_RINT), DT_FP32)
    return Quantized(pypto.cast(pypto.cast(whole, DT_FP16), DT_INT8), scale)


class Input(NamedTuple):
    """[rows, in], in each form that some weights take."""

    rows: int
    rounded: Tensor | None
    quantized: Quantized | None

    @classmethod
    def of(cls, x: Tensor, *weights: Weight) -> "Input":
        """`x` is rounded in the vector tile that made it, or quantised, once for all of them."""
        quantizes = [weight.quantizes_inputs for weight in weights]
        is_adapted = any(weight.adapter is not None for weight in weights)
        rounded = None if all(quantizes) and not is_adapted else round_like(x, weights[0])
        if not any(quantizes):
            return cls(x.shape[0], rounded, None)
        with tiles.for_quantizing(x.shape[1]):
            return cls(x.shape[0], rounded, _quantize(widen(x)))


def _grouped_products(x: Input, weights: tuple[Weight, ...]) -> list[Tensor | None]:
    """Of those weights that have groups, which are best multiplied together."""
    coded = [weight.codes for weight in weights if weight.codes is not None]
    found = iter(grouped.products(x.rounded, coded) if coded else ())
    return [None if weight.codes is None else next(found) for weight in weights]


def _apply(x: Input, weight: Weight, columns: int, used: Scalar, y: Tensor | None) -> Tensor:
    if y is None:
        y = import_module(f"{formats.__name__}.{weight.format}").product(x, weight, columns, used)
    else:
        y = y + 0.0  # an earlier function's result cannot be stored or assigned as it is
    return plus(adapted(y, x.rounded, weight.adapter, columns), weight.bias)


def apply(x: Input, weight: Weight, columns: int, used: Scalar = 1) -> Tensor:
    """Scales and biases are applied in the vector tile that is set."""
    return _apply(x, weight, columns, used, *_grouped_products(x, (weight,)))


def project(
    x: Tensor | Input, *weights: Weight, by_row: bool = False, columns: int = 0
) -> list[Tensor]:
    """x: [rows, in] -> fp32 [rows, out] for each weight.

    Scales and biases are applied in the tile that is left set, so that they share a task with what
    follows: the product's own, or whole rows with `by_row`. `columns` overrides a task's width.
    """
    x = x if isinstance(x, Input) else Input.of(x, *weights)
    widths = [weight.outputs for weight in weights]
    columns = columns or tiles.columns_for(x.rows, widths, x.quantized is not None)
    results = []
    for weight, y in zip(weights, _grouped_products(x, weights), strict=True):
        if by_row or (y is not None and x.rows == 1):
            tiles.for_whole_rows(weight.outputs)
        else:
            tiles.for_columns(x.rows, columns)
        results.append(_apply(x, weight, columns, 1, y))
    return results


def project_narrow(x: Tensor, weight: Weight) -> Tensor:
    """Onto a few outputs, by floats that may be fp32. `x` is rounded as for any other weight."""
    rows, depth = x.shape
    tiles.for_whole_rows(depth)
    rounded = round_like(x, weight)
    x = round_like(rounded, weight.values)
    parts = tiles.narrow_depths_for(rows, depth)
    fp32 = x.dtype == DT_FP32
    y = split_k(
        x, weight.values, parts, lambda _: tiles.for_narrow_projection(rows, fp32=fp32), DT_FP32
    )
    return adapted(y, rounded, weight.adapter, 16)
