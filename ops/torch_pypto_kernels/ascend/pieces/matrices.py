"""Products of plain matrices, on the cube cores."""

from collections.abc import Callable

import pypto
from pypto import DT_FP32, DT_INT8, DT_INT32, DataType, Tensor

from . import tiles
from .rowwise import round_like, total, widen
from .tensors import Scalar


def split_k(
    x: Tensor,
    matrix: Tensor,
    parts: list[range],
    set_tiles: Callable[[int], None],
    dtype: DataType,
    used: Scalar = 1,
) -> Tensor:
    """x @ matrix.T, as the sum over `parts` of the depth. `set_tiles` takes a part's length."""

    def product(part: range) -> Tensor:
        def cut(operand: Tensor) -> Tensor:
            if len(parts) == 1 and isinstance(used, int):
                return operand
            shape = [operand.shape[0], len(part)]
            valid = [shape[0], len(part) * used]
            return pypto.view(operand, shape, [0, part.start], valid_shape=valid)

        set_tiles(len(part))
        return pypto.matmul(cut(x), cut(matrix), dtype, b_trans=True)

    return total(map(product, parts))


def multiply(
    x: Tensor, matrix: Tensor, columns: int, used: Scalar = 1, like: Tensor | None = None
) -> Tensor:
    """x: [rows, in]; matrix: [out, in] -> [rows, out], in tasks of so many `columns`.

    The result is fp32, or rounded `like` a tensor. Where `used` is 0 the product has no depth:
    nothing is loaded, and the result is anything.
    """
    (rows, depth), int8 = x.shape, matrix.dtype == DT_INT8
    parts = tiles.depths_for(rows, depth, columns, int8)
    # The cube rounds its result on the way out, unless that is a part of a sum.
    dtype = DT_INT32 if int8 else DT_FP32 if like is None or len(parts) > 1 else like.dtype
    y = split_k(
        x, matrix, parts, lambda size: tiles.for_projection(rows, size, columns, int8), dtype, used
    )
    return widen(y) if like is None else round_like(y, like)
