"""Pieces that work on a run of tokens. They compute in fp32."""

import math
import operator
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT8, DT_INT32, Tensor

from . import int8, tiles
from .tensors import Scalar, Tensors


class Projection(NamedTuple):
    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [1, out]
    scale: Tensor | None = None  # [1, out], of an int8 weight

    @classmethod
    def named(cls, t: Tensors, name: str) -> "Projection":
        """By the arguments `{name}_weight`, `{name}_bias` and `{name}_weight_scale`."""
        return cls(*(vars(t).get(f"{name}_{part}") for part in ("weight", "bias", "weight_scale")))

    def part(self, first: Scalar, count: int) -> "Projection":
        """The projection onto `count` outputs from `first`."""
        weight = pypto.view(self.weight, [count, self.weight.shape[1]], [first, 0])
        rest = (None if x is None else pypto.view(x, [1, count], [0, first]) for x in self[1:])
        return Projection(weight, *rest)


def total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(operator.add, terms)


def widen(x: Tensor) -> Tensor:
    # On hardware a cast to the same type is undefined.
    return x if x.dtype == DT_FP32 else pypto.cast(x, DT_FP32)


def round_like(x: Tensor, other: Tensor) -> Tensor:
    return x if x.dtype == other.dtype else pypto.cast(x, other.dtype, pypto.CastMode.CAST_RINT)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Along the last axis. `weight` broadcasts along one axis at most: two do not compile."""
    x = widen(x)
    mean_square = pypto.sum(x * x, dim=-1, keepdim=True) * (1.0 / x.shape[-1])
    # The rsqrt instruction is an approximation.
    return x / pypto.sqrt(mean_square + eps) * widen(weight)


def normed_input(x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None) -> Tensor:
    """[rows, hidden] -> fp32"""
    tiles.for_whole_rows(x.shape[1])
    # Widening a weight once for all rows would be a task of its own, which they all wait for.
    weight = weight if x.shape[0] == 1 else pypto.expand_clone(weight, x.shape)
    return _plus(rms_norm(x, weight, eps), bias)


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + widen(bias)


class Input(NamedTuple):
    """[rows, in], in each form that some projections take."""

    rows: int
    rounded: Tensor | None
    quantized: int8.Quantized | None

    @classmethod
    def of(cls, x: Tensor, *projections: Projection) -> "Input":
        """`x` is rounded in the vector tile that made it, or quantised, once for all of them."""
        floats = [each.weight for each in projections if each.scale is None]
        rounded = round_like(x, floats[0]) if floats else None
        if len(floats) == len(projections):
            return cls(x.shape[0], rounded, None)
        with tiles.for_quantizing(x.shape[1]):
            return cls(x.shape[0], rounded, int8.quantize(widen(x)))


def multiply(x: Tensor, weight: Tensor, columns: int, used: Scalar = 1) -> Tensor:
    """x: [rows, in]; weight: [out, in] -> fp32 [rows, out], in tasks of so many `columns`.

    Where `used` is 0 the product has no depth: nothing is loaded, and the result is anything.
    """
    (rows, depth), is_int8 = x.shape, weight.dtype == DT_INT8

    def product(part: range) -> Tensor:
        def cut(operand: Tensor) -> Tensor:
            if len(part) == depth and isinstance(used, int):
                return operand
            shape = [operand.shape[0], len(part)]
            valid = [shape[0], len(part) * used]
            return pypto.view(operand, shape, [0, part.start], valid_shape=valid)

        tiles.for_projection(rows, len(part), columns, is_int8)
        return pypto.matmul(cut(x), cut(weight), DT_INT32 if is_int8 else DT_FP32, b_trans=True)

    return widen(total(map(product, tiles.depths_for(rows, depth, columns, is_int8))))


def apply(x: Input, projection: Projection, columns: int, used: Scalar = 1) -> Tensor:
    """Scales and biases are applied in the vector tile that is set."""
    weight, bias, scale = projection
    if scale is None:
        return _plus(multiply(x.rounded, weight, columns, used), bias)
    assert x.quantized is not None
    codes, row_scale = x.quantized
    return _plus(multiply(codes, weight, columns, used) * row_scale * scale, bias)


def project(
    x: Tensor | Input, *projections: Projection, by_row: bool = False, columns: int = 0
) -> list[Tensor]:
    """x: [rows, in] -> fp32 [rows, out] for each projection.

    Scales and biases are applied in the tile that is left set, so that they share a task with what
    follows: the product's own, or whole rows with `by_row`. `columns` overrides a task's width.
    """
    x = x if isinstance(x, Input) else Input.of(x, *projections)
    widths = [each.weight.shape[0] for each in projections]
    columns = columns or tiles.columns_for(x.rows, widths, x.quantized is not None)
    results = []
    for projection, width in zip(projections, widths, strict=True):
        if by_row:
            tiles.for_whole_rows(width)
        else:
            tiles.for_columns(x.rows, columns)
        results.append(apply(x, projection, columns))
    return results


def split_heads(x: Tensor, head_dim: int, norm: Tensor | None, eps: float) -> Tensor:
    """[rows, heads * head_dim] -> [rows, heads, head_dim], normalised where there is a `norm`."""
    rows, heads = x.shape[0], x.shape[1] // head_dim
    tiles.for_whole_rows(x.shape[1])
    x = pypto.reshape(x, [rows, heads, head_dim])
    tiles.for_heads(heads, head_dim)
    if norm is None:
        return x
    weight = widen(pypto.reshape(norm, [1, 1, head_dim]))
    return rms_norm(x, pypto.expand_clone(weight, [1, heads, head_dim]), eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x: [rows, heads, head_dim]; cos, sin: [rows, 1, head_dim]"""
    rows, heads, head_dim = x.shape
    if interleaved:
        pypto.set_vec_tile_shapes(head_dim)
        position = pypto.arange(0.0, float(head_dim), 1.0)
        sign = (position - pypto.floor(position * 0.5) * 2.0) * 2.0 - 1.0  # -1, 1, -1, 1, ...
        partner = pypto.cast(position - sign, pypto.DT_INT32)
        sign, partner = (pypto.reshape(each, [1, 1, head_dim]) for each in (sign, partner))
        tiles.for_heads(heads, head_dim)
        partner = pypto.expand_clone(pypto.expand_clone(partner, [1, heads, head_dim]), x.shape)
        # index_select is shorter, and gives other numbers after the passes than before them.
        return x * cos + pypto.gather(x, 2, partner) * (sin * sign)
    half = head_dim // 2
    low, high = (pypto.view(x, [rows, heads, half], [0, 0, start]) for start in (0, half))
    return x * cos + pypto.concat([high * -1.0, low], 2) * sin


def as_rows_of(x: Tensor, tensor: Tensor) -> Tensor:
    """`x`, rounded and reshaped to be stored in `tensor`."""
    width = tensor.shape[1]
    x = round_like(x, tensor)
    shape = [math.prod(x.shape) // width, width]
    return x if x.shape == shape else pypto.reshape(x, shape)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate / (pypto.exp(gate * -1.0) + 1.0) * up
