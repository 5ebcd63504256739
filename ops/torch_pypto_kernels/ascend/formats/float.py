"""Weights in the model's dtype."""

from pypto import Tensor

from ..pieces.matrices import multiply
from ..pieces.projections import Input, Weight
from ..pieces.tensors import Scalar


def product(x: Input, weight: Weight, columns: int, used: Scalar) -> Tensor:
    return multiply(x.rounded, weight.values, columns, used)
