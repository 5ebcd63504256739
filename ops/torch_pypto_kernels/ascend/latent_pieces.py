"""Pieces that DeepSeek's layers add to the dense ones. They compute in fp32."""

from collections.abc import Callable

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from . import row_tiles, tiles
from .pieces import round_like, widen


def project_narrow(x: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """Onto a few outputs, by a weight that may be fp32. `x` is rounded to `like` all the same."""
    tiles.for_whole_rows(x.shape[1])
    x = round_like(round_like(x, like), weight)
    row_tiles.for_narrow_projection(x.shape[0])
    return pypto.matmul(x, weight, DT_FP32, b_trans=True)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """x: [rows, width]"""
    share = 1.0 / x.shape[1]
    x = x - pypto.sum(x, dim=-1, keepdim=True) * share
    variance = pypto.sum(x * x, dim=-1, keepdim=True) * share
    return x / pypto.sqrt(variance + eps) * widen(weight) + widen(bias)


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


def evens_first(width: int) -> Tensor:
    """An order for `reordered`. `gathermask` is shorter, and unknown to the cost model."""
    pypto.set_vec_tile_shapes(width)
    place = pypto.arange(0.0, float(width), 1.0)
    source = place * 2.0 - pypto.floor((place + 0.5) * (2.0 / width)) * (width - 1.0)
    return pypto.reshape(pypto.cast(source, DT_INT32), [1, 1, width])


def reordered(x: Tensor, order: Tensor) -> Tensor:
    """x: [rows, heads, width]; order: int32 [1, 1, width]"""
    rows, heads, width = x.shape
    tiles.for_heads(heads, width)
    # Rows come first, so that no tile needs another's and the copies stay in their tasks.
    for shape in ([rows, 1, width], x.shape):
        order = order if order.shape == shape else pypto.expand_clone(order, shape)
    return pypto.gather(x, 2, order)
