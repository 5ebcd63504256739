"""The vector cores expand a slab of a weight, and the cube cores multiply by it.

That is in fp16 for any model, since bf16 would round away too much of what the codes stand for.
"""

from collections.abc import Sequence
from functools import partial

import pypto
from pypto import DT_FP16, DT_FP32, CastMode, Tensor

from .. import tiles
from ..matrices import multiply
from ..rowwise import total, widen
from ..tensors import in_turn
from . import code_tiles
from .codes import Codes
from .inputs import dealt, in_fp16, in_order
from .slabs import Slab, by_group, in_slabs

_PEAK = 1 << 14
_EXPANDING = 1 << 10  # a scope


def _expanded(slab: Slab) -> list[Tensor]:
    """fp16 [outputs, in / per_byte] for each plane."""
    codes, book, width = slab.codes, slab.codes.book, slab.codes.values.shape[2]
    tile, matrices = code_tiles.for_expanding(codes), []
    # PyPTO would spread a tile's scales in one task, and apply them in another.
    pypto.set_pass_options(sg_set_scope=_EXPANDING)
    tile.set_by_group()
    scale, *zeros = (
        widen(slab.of(codes.scale, [codes.groups, 1], at)) for at in range(1 + book.has_zero)
    )
    for plane, excess in zip(slab.planes(tile, 0, width), book.excess, strict=True):
        tile.set()
        levels = by_group(plane, tile)
        for zero in zeros:
            levels = levels - (zero + -float(book.middle)) * float(excess)
        scaled = levels * (scale * (book.unit / excess))
        matrices.append(pypto.cast(scaled, DT_FP16, CastMode.CAST_RINT))
    pypto.set_pass_options(sg_set_scope=-1)
    return [pypto.reshape(each, [slab.size, width]) for each in matrices]


def _multiply(inputs: list[Tensor], row_scale: Tensor | None, y: Tensor, slab: Slab) -> None:
    """inputs: [rows, in / per_byte] for each plane; y: [rows, outputs]"""
    code_tiles.join_tasks(4)
    pairs, columns = zip(inputs, _expanded(slab), strict=True), code_tiles.CUBE_COLUMNS
    tiles.for_columns(y.shape[0], columns)
    found = total(multiply(x, matrix, columns) for x, matrix in pairs)
    pypto.assemble(found if row_scale is None else found * row_scale, [0, slab.first], y)


def _planes(x: Tensor, count: int) -> list[Tensor]:
    shape = [x.shape[0], x.shape[1] // count]
    return [x] if count == 1 else [pypto.reshape(each, shape) for each in dealt(x, [1.0, 1.0])]


def products(x: Tensor, weights: Sequence[Codes]) -> list[Tensor]:
    rows, keys = x.shape[0], [(each.book.bits, id(each.order)) for each in weights]
    row_scale = None
    tiles.for_whole_rows(x.shape[1])
    # Beside the work before or after it, PyPTO would scale all the rows in one long task.
    for _ in in_turn("in_fp16", barrier=True) if x.dtype != DT_FP16 else ():
        x, row_scale = in_fp16(x, _PEAK)
    inputs = {
        key: _planes(in_order(x, each), each.book.per_byte)
        for key, each in dict(zip(keys, weights, strict=True)).items()
    }
    results = [pypto.tensor([rows, each.outputs], DT_FP32, "product") for each in weights]
    for key, codes, y in zip(keys, weights, results, strict=True):
        work = partial(_multiply, inputs[key], row_scale, y)
        in_slabs(codes, code_tiles.CUBE_COLUMNS, y is results[0], work)
    for _ in in_turn("product", barrier=True):
        pass
    return results
