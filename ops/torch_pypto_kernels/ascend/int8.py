"""Int8 weights against activations that are quantised a row at a time."""

from typing import NamedTuple

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_INT32, CastMode, Tensor

from ..spec import KernelSpec
from . import tiles
from .pieces import round_like, widen
from .tensors import Tensors, chunks

_LEAST_SCALE = 1e-30  # of an all-zero row


class Quantized(NamedTuple):
    codes: Tensor  # int8 [rows, in]
    scale: Tensor  # fp32 [rows, 1]


def quantize(x: Tensor) -> Quantized:
    tiles.for_whole_rows(x.shape[1])
    x = widen(x)
    peak = pypto.amax(pypto.abs(x), dim=-1, keepdim=True)
    scale = pypto.maximum(peak / 127.0, _LEAST_SCALE)
    # No cast leads from fp32 to int8. Rounding comes first, so that fp16 holds every value exactly.
    whole = pypto.cast(pypto.cast(x / scale, DT_INT32, CastMode.CAST_RINT), DT_FP32)
    return Quantized(pypto.cast(pypto.cast(whole, DT_FP16), DT_INT8), scale)


def multiply(x: Quantized, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """weight: [out, in]; weight_scale: [1, out] -> fp32 [rows, out]"""
    sums = pypto.matmul(x.codes, weight, DT_INT32, b_trans=True)
    return pypto.cast(sums, DT_FP32) * x.scale * weight_scale


def int8_linear(t: Tensors, spec: KernelSpec) -> None:
    for rows in chunks(t.hidden.shape[0], spec.rows, "linear"):
        pypto.set_semantic_label("linear")
        x = quantize(rows.of(t.hidden))
        pypto.set_cube_tile_shapes([32, 32], [128, 512], [128, 128])
        tiles.for_columns(rows.size, 128)
        y = multiply(x, t.linear_weight, t.linear_weight_scale)
        y = y if t.linear_bias is None else y + widen(t.linear_bias)
        rows.store(round_like(y, t.out), t.out)
