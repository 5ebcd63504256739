"""Floats in e2m1, whose sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""

import pypto
from pypto import Tensor

from ..pieces.grouped.codes import Codebook, split_sign


def _levels(centred: Tensor) -> Tensor:
    sign, size = split_sign(centred, 8)
    return (size + pypto.maximum(size, 0.0) + pypto.maximum(size, 2.0) * 2.0) * sign


CODEBOOK = Codebook(bits=4, largest=64, unit=-1 / 8, levels=_levels)
