"""Int8 weights against activations that are quantised a row at a time."""

from typing import NamedTuple

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_INT32, CastMode, Tensor

_LEAST_SCALE = 1e-30  # of an all-zero row


class Quantized(NamedTuple):
    codes: Tensor  # int8 [rows, in]
    scale: Tensor  # fp32 [rows, 1]


def quantize(x: Tensor) -> Quantized:
    """x: fp32 [rows, in]"""
    peak = pypto.amax(pypto.abs(x), dim=-1, keepdim=True)
    scale = pypto.maximum(peak / 127.0, _LEAST_SCALE)
    # No cast leads from fp32 to int8. Rounding comes first, so that fp16 holds every value exactly.
    whole = pypto.cast(pypto.cast(x / scale, DT_INT32, CastMode.CAST_RINT), DT_FP32)
    return Quantized(pypto.cast(pypto.cast(whole, DT_FP16), DT_INT8), scale)
