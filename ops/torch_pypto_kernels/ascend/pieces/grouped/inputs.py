"""Puts a product's inputs in the order of a weight's codes."""

import math
from collections.abc import Sequence

import pypto
from pypto import DT_INT32, Tensor

from .. import tiles
from ..rowwise import round_like, widen
from . import code_tiles
from .codes import Codes

_MARKING = 1 << 9  # a scope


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
