"""Norms, RoPE and activations, on a run of tokens. They compute in fp32."""

import math
import operator
from collections.abc import Iterable
from functools import reduce

import pypto
from pypto import DT_FP32, Tensor

from . import tiles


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
    return plus(rms_norm(x, weight, eps), bias)


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + widen(bias)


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
