"""Int8 weights with a scale for each output, against inputs with one for each row."""

from pypto import Tensor

from ..pieces.matrices import multiply
from ..pieces.projections import Input, Weight
from ..pieces.tensors import Scalar


def product(x: Input, weight: Weight, columns: int, used: Scalar) -> Tensor:
    assert x.quantized is not None
    codes, row_scale = x.quantized
    return multiply(codes, weight.values, columns, used) * row_scale * weight.scale
