"""A projection's weight as one value, and the formats that it can be in."""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import TypeVar

# A tensor, or what stands for one, such as a graph's node.
T = TypeVar("T", default=Tensor)
_LEAST_SCALE = 1e-30  # of an all-zero row


class Weight(NamedTuple, Generic[T]):
    """values: [outputs, inputs], or [experts, outputs, inputs]; bias: [outputs]"""

    format: "Format"
    values: T
    scale: T | None = None
    bias: T | None = None

    def tensors(self) -> dict[str, T]:
        """Those that it has, by what follows the projection's name in an op's schema."""
        found = {"_weight": self.values, "_weight_scale": self.scale, "_bias": self.bias}
        return {suffix: tensor for suffix, tensor in found.items() if tensor is not None}

    def arguments(self, name: str) -> dict[str, T]:
        """As the projection `name` of an op, by the schema's names."""
        return {name + suffix: tensor for suffix, tensor in self.tensors().items()}

    def map(self, change: Callable[[T], T]) -> "Weight[T]":
        """With each of its tensors changed."""
        rest = [None if tensor is None else change(tensor) for tensor in self[2:]]
        return Weight(self.format, change(self.values), *rest)


class Format:
    """How a weight is stored, and what a product with it means. This one is a plain matrix."""

    name = "float"
    dtype: torch.dtype | None = None  # of `values`, unless that is the model's
    most_inputs: int | None = None
    quantizes_inputs = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    def scale_shape(self, shape: Sequence[int]) -> list[int] | None:
        """Of the fp32 scales that go with values of this shape, if any do."""
        return None

    def encode(self, matrix: Tensor) -> Weight:
        """The nearest weight to a matrix of floats."""
        return Weight(self, matrix)

    def multiply(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        """x @ weight.T in fp32, without the bias. `dtype` is the model's."""
        return F.linear(x.to(dtype).float(), weight.values.float())


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., n] -> whole numbers within 127, ties to even, and their [..., 1] scale. In fp32."""
    x = x.float()
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=_LEAST_SCALE)
    return (x / scale).round(), scale


class _Int8(Format):
    """A8W8: a scale for each output, and one for each token that is found at run time."""

    name = "int8"
    dtype = torch.int8
    most_inputs = 2**17  # more could overflow int32
    quantizes_inputs = True

    def scale_shape(self, shape: Sequence[int]) -> list[int]:
        return [*shape[:-1], 1]

    def encode(self, matrix: Tensor) -> Weight:
        codes, scale = quantize_rows(matrix)
        return Weight(self, codes.to(torch.int8), scale)

    def multiply(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        assert weight.scale is not None
        codes, scale = quantize_rows(x)
        # Not every device multiplies integers. Up to 2^24, these sums are exactly int32's.
        return F.linear(codes, weight.values.float()) * scale * weight.scale.T


FLOAT, INT8 = FORMATS = Format(), _Int8()
_BY_DTYPE = {format.dtype: format for format in FORMATS}


def format_of(dtype: torch.dtype) -> Format:
    """The format that an op's `*_weight` argument of this dtype is in."""
    return _BY_DTYPE.get(dtype, FLOAT)


def expert(weight: Weight, index: int | slice) -> Weight:
    """Of a stack of experts."""
    return weight.map(lambda tensor: tensor[index])
