"""Puts a product's inputs in fp16, and in the order of a weight's codes."""

import math
from collections.abc import Sequence
from functools import reduce

import pypto
from pypto import DT_FP16, DT_INT32, CastMode, Tensor

from .. import tiles
from ..rowwise import round_like, widen
from . import code_tiles
from .codes import Codes

_LEAST_PEAK = 1e-30  # of an all-zero row
_MARKING = 1 << 9  # a scope


def _peaks(x: Tensor) -> Tensor:
    """PyPTO would compare a row's tiles element by element, which takes far longer."""
    (rows, width), step = x.shape, pypto.get_vec_tile_shapes()[1]
    parts = (pypto.view(x, [rows, min(step, width - at)], [0, at]) for at in range(0, width, step))
    return reduce(pypto.maximum, (pypto.amax(pypto.abs(each), -1, True) for each in parts))


def in_fp16(x: Tensor, peak: int) -> tuple[Tensor, Tensor]:
    """With that `peak` in each row, and the [rows, 1] scale that undoes it."""
    with tiles.for_quantizing(x.shape[1]):
        scale = pypto.maximum(_peaks(x := widen(x)), _LEAST_PEAK) * (1 / peak)
        return pypto.cast(x / scale, DT_FP16, CastMode.CAST_RINT), scale


def in_order(x: Tensor, codes: Codes) -> Tensor:
    """The input that each column multiplies."""
    if codes.order is None:
        return x
    shape = [1, codes.inputs]
    order = pypto.view(codes.order, shape, [codes.place(), 0], valid_shape=shape)
    code_tiles.for_gathering(x.shape[0])
    order = pypto.minimum(pypto.maximum(widen(order), 0.0), codes.inputs - 1.0)
    order = pypto.cast(order, DT_INT32)
    return pypto.gather(x, 1, order if x.shape == shape else pypto.expand_clone(order, x.shape))


def _marks(width: int, factors: Sequence[float], like: Tensor) -> list[Tensor]:
    """[width / 2, width] for the n-th factor, which it holds in column 2 * i + n of each row i."""
    pypto.set_vec_tile_shapes(count := width * width // 2)
    pypto.set_pass_options(sg_set_scope=_MARKING)
    places = pypto.reshape(pypto.arange(0.0, float(count), 1.0), [width // 2, width])
    pypto.set_vec_tile_shapes(width // 2, width)
    beyond = places - pypto.floor((places + 0.5) * (1 / (width + 2))) * (width + 2.0)
    marks = [
        round_like(pypto.minimum(pypto.abs(beyond + -float(n)) + -1.0, 0.0) * -factor, like)
        for n, factor in enumerate(factors)
    ]
    pypto.set_pass_options(sg_set_scope=-1)
    return marks


def dealt(x: Tensor, factors: Sequence[float]) -> list[Tensor]:
    """The inputs of each byte's first code and of its second, times their factors, in any shape.

    Products with a matrix of marks pick them out. A gather would work out each one's address.
    """
    depth = math.gcd(x.shape[1], code_tiles.DEALT_COLUMNS)
    marks = _marks(depth, factors, x)
    tiles.for_whole_rows(x.shape[1])
    x = pypto.reshape(x, [math.prod(x.shape) // depth, depth])
    code_tiles.for_dealing(x.shape[0], depth)
    return [pypto.matmul(x, each, x.dtype, b_trans=True) for each in marks]
