"""Floats in e4m3."""

import math

import pypto
from pypto import DT_FP16, CastMode, Tensor

from ..pieces.grouped.codes import Codebook, rounded, split_sign
from ..pieces.rowwise import widen


def _levels(centred: Tensor) -> Tensor:
    sign, size = split_sign(centred, 128)
    size = size + 4.5
    exponent = pypto.maximum(rounded(size, 8, plus=-56), -104.0)  # 8 * (max(e, 1) - 14)
    # In fp32 the exponential is close enough to its power of two to round to it.
    power = pypto.cast(pypto.exp(widen(exponent) * (math.log(2) / 8)), DT_FP16, CastMode.CAST_RINT)
    return (size - exponent + -44.5) * sign * power


CODEBOOK = Codebook(bits=8, largest=2048, unit=-1 / 4, levels=_levels)
