"""Norms, RoPE and activations, on a run of tokens. They compute in fp32."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce

import pypto
from pypto import DT_FP32, Tensor

from ..spec import KernelSpec
from . import tiles


def total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(operator.add, terms)


def joined(parts: list[Tensor]) -> Tensor:
    """Side by side. PyPTO does not vouch for a `concat` of one."""
    return parts[0] if len(parts) == 1 else pypto.concat(parts, 1)


def widen(x: Tensor) -> Tensor:
    # On hardware a cast to the same type is undefined.
    return x if x.dtype == DT_FP32 else pypto.cast(x, DT_FP32)


def round_like(x: Tensor, other: Tensor) -> Tensor:
    return x if x.dtype == other.dtype else pypto.cast(x, other.dtype, pypto.CastMode.CAST_RINT)


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centered: bool = False) -> Tensor:
    """Along the last axis. `weight` broadcasts along one axis at most: two do not compile."""
    x = widen(x)
    mean_square = pypto.sum(x * x, dim=-1, keepdim=True) * (1.0 / x.shape[-1])
    # The rsqrt instruction is an approximation.
    return x / pypto.sqrt(mean_square + eps) * _gain(weight, zero_centered)


def _gain(weight: Tensor, zero_centered: bool) -> Tensor:
    return widen(weight) + 1.0 if zero_centered else widen(weight)


def normed_input(
    x: Tensor, weight: Tensor, eps: float, bias: Tensor | None = None, zero_centered: bool = False
) -> Tensor:
    """[rows, hidden] -> fp32"""
    tiles.for_whole_rows(x.shape[1])
    tiles.keep_chains_whole()
    # Widening a weight once for all rows would be a task of its own, which they all wait for.
    weight = weight if x.shape[0] == 1 else pypto.expand_clone(weight, x.shape)
    return plus(rms_norm(x, weight, eps, zero_centered), bias)


def model_norm(spec: KernelSpec, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Before attention, an MLP or the LM head."""
    return normed_input(x, weight, spec.eps, bias, spec.zero_centered)


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + widen(bias)


def normed_heads(x: Tensor, norm: Tensor | None, eps: float, zero_centered: bool = False) -> Tensor:
    """x: [rows, heads, head_dim], which stays as it is without a `norm`."""
    _, heads, head_dim = x.shape
    tiles.for_heads(heads, head_dim)
    if norm is None:
        return x
    weight = _gain(pypto.reshape(norm, [1, 1, head_dim]), zero_centered)
    return rms_norm(x, pypto.expand_clone(weight, [1, heads, head_dim]), eps)


def split_heads(x: Tensor, head_dim: int) -> Tensor:
    """[rows, heads * head_dim] -> [rows, heads, head_dim]"""
    rows, heads = x.shape[0], x.shape[1] // head_dim
    tiles.for_whole_rows(x.shape[1])
    x = pypto.reshape(x, [rows, heads, head_dim])
    tiles.for_heads(heads, head_dim)
    return x


def on_part(x: Tensor, start: int, size: int, change: Callable[[Tensor], Tensor]) -> Tensor:
    """x: [rows, heads, width], with `size` elements of each head from `start` changed."""
    rows, heads, width = x.shape
    if size == width:
        return change(x)
    before, part, after = (
        [pypto.view(x, [rows, heads, count], [0, 0, first])] if count else []
        for first, count in ((0, start), (start, size), (start + size, width - start - size))
    )
    parts = [*before, change(*part), *after]
    tiles.for_heads(heads, width)
    return pypto.concat(parts, 2)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x: [rows, heads, head_dim]; cos, sin: [rows, 1, as much of a head's start as turns]"""
    rows, heads, head_dim = x.shape
    if cos.shape[2] < head_dim:
        return on_part(x, 0, cos.shape[2], lambda start: rotate(start, cos, sin, interleaved))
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
    # PyPTO would take a bare view through memory.
    return x * cos + pypto.concat([high * -1.0, low * 1.0], 2) * sin


def as_rows_of(x: Tensor, tensor: Tensor) -> Tensor:
    """`x`, rounded and reshaped to be stored in `tensor`."""
    width = tensor.shape[1]
    x = round_like(x, tensor)
    shape = [math.prod(x.shape) // width, width]
    return x if x.shape == shape else pypto.reshape(x, shape)


def sigmoid(x: Tensor) -> Tensor:
    # The reciprocal instruction is an approximation.
    return pypto.full(x.shape, 1.0, DT_FP32) / (pypto.exp(x * -1.0) + 1.0)


def softplus(x: Tensor) -> Tensor:
    small = pypto.exp(pypto.abs(x) * -1.0)
    # 1 + small loses a tiny `small`, and there the series' bounds take over.
    log = pypto.maximum(pypto.minimum(pypto.log(small + 1.0), small), small - small * small * 0.5)
    return pypto.maximum(x, 0.0) + log


def silu(x: Tensor) -> Tensor:
    return x / (pypto.exp(x * -1.0) + 1.0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up
