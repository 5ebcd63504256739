"""LoRA: two thin products beside a weight's own. Their matrices may be fp32."""

from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from . import tiles
from .rowwise import round_like, total


class Adapter(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


def _like(x: Tensor, matrix: Tensor) -> Tensor:
    tiles.for_columns(x.shape[0], tiles.even(x.shape[1] + -x.shape[1] % 16, 1024, 16))
    return round_like(x, matrix)


def _down(x: Tensor, matrix: Tensor, transposed: bool) -> Tensor:
    x, (rows, depth) = _like(x, matrix), x.shape
    parts = tiles.narrow_depths_for(rows, depth) if transposed else [range(depth)]

    def product(part: range) -> Tensor:
        operands = [
            each
            if len(parts) == 1
            else pypto.view(each, [each.shape[0], len(part)], [0, part.start])
            for each in (x, matrix)
        ]
        tiles.for_narrow_projection(rows)
        return pypto.matmul(*operands, DT_FP32, b_trans=transposed)

    return total(map(product, parts))


def adapted(
    y: Tensor, x: Tensor, adapter: Adapter | None, columns: int, backwards: bool = False
) -> Tensor:
    """fp32 `y` plus the adapter's part for `x`, added in the vector tile that is set.

    That part is x @ (b @ a).T, or x @ b @ a if `backwards`. A task has so many `columns` of it.
    """
    if adapter is None:
        return y
    vector_tile = pypto.get_vec_tile_shapes()
    first, second = (adapter.b, adapter.a) if backwards else (adapter.a, adapter.b)
    low = _like(_down(x, first, not backwards), second)
    tiles.for_adapter(low.shape[0], low.shape[1], columns)
    part = pypto.matmul(low, second, DT_FP32, b_trans=not backwards)
    pypto.set_vec_tile_shapes(*vector_tile)
    return y + part * adapter.scale
