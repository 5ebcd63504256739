"""A projection's weight as one value, and the formats that it can be in."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from typing_extensions import TypeVar

# A tensor, or what stands for one, such as a graph's node.
T = TypeVar("T", default=Tensor)
_LEAST_SCALE = 1e-30  # of an all-zero row


# What follows a projection's name in an op's schema, for each of a Weight's fields.
SUFFIXES = "_weight_format", "_weight", "_weight_scale", "_bias", "_weight_order"
# And in `Operands`, for each of its Adapter's.
ADAPTER_SUFFIXES = "_adapter_a", "_adapter_b", "_adapter_scale"
_ENCODED_GROUP = 32
LEAST_GROUP = 16


class Adapter(NamedTuple, Generic[T]):
    """LoRA: `scale * b @ a` is added to a weight. a: [rank, inputs]; b: [outputs, rank]"""

    a: T
    b: T
    scale: float

    def map(self, change: Callable[[T], T]) -> "Adapter[T]":
        return Adapter(change(self.a), change(self.b), self.scale)

    def arguments(self, name: str) -> dict[str, Any]:
        return {name + end: x for end, x in zip(ADAPTER_SUFFIXES, self, strict=True)}


class Weight(NamedTuple, Generic[T]):
    """values: [outputs, inputs] as its format stores that, or a stack of those; bias: [outputs]"""

    format: "Format"
    values: T
    scale: T | None = None
    bias: T | None = None
    order: T | None = None
    adapter: Adapter[T] | None = None

    def arguments(self, name: str) -> dict[str, Any]:
        """As the projection `name` of an op, by the names that `Operands` keeps."""
        parts = self.format.name if self.format.is_named else None, *self[1:-1]
        own = {name + end: x for end, x in zip(SUFFIXES, parts, strict=True) if x is not None}
        return own if self.adapter is None else own | self.adapter.arguments(name)

    def map(self, change: Callable[[T], T]) -> "Weight[T]":
        """With each of its tensors changed."""
        scale, bias, order = (None if tensor is None else change(tensor) for tensor in self[2:-1])
        adapter = None if self.adapter is None else self.adapter.map(change)
        return Weight(self.format, change(self.values), scale, bias, order, adapter)

    @property
    def inputs(self) -> int:
        return cast(Tensor, self.values).shape[-1] * self.format.per_element


class Format:
    """How a weight is stored, and what a product with it means. This one is a plain matrix."""

    name = "float"
    dtype: torch.dtype | None = None  # of `values`, unless that is the model's
    per_element = 1  # inputs in an element of `values`
    is_named = False  # in a call. The others are known by their dtypes
    quantizes_inputs = False

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    def check(self, name: str, weight: Weight) -> None:
        """Raises unless the tensors beside `values` are this format's."""
        if weight.scale is not None:
            raise ValueError(
                f"{name}_weight must be torch.int8, since there is a {name}_weight_scale and no "
                f"{name}_weight_format, and is {weight.values.dtype}"
            )
        _check_in_order(name, weight)

    def encode(self, matrix: Tensor) -> Weight:
        """The nearest weight to a matrix of floats."""
        return Weight(self, matrix)

    def decode(self, weight: Weight) -> Tensor:
        """The fp32 matrix that it stands for."""
        return weight.values.float()

    def multiply(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        """x @ weight.T in fp32, without the bias or the adapter. `dtype` is the model's."""
        return F.linear(x.to(dtype).float(), self.decode(weight))


def _check_in_order(name: str, weight: Weight) -> None:
    if weight.order is not None:
        raise ValueError(f"{name}_weight_order is given, and {weight.format} has none")


def _check_part(name: str, part: Tensor | None, shape: list[int], *dtypes: torch.dtype) -> None:
    if part is not None and ([*part.shape] != shape or part.dtype not in dtypes):
        wanted, found = " or ".join(map(str, dtypes)), f"{part.dtype} {[*part.shape]}"
        raise ValueError(f"{name} must be {wanted} {shape}, and is {found}")


def _scale_of(name: str, weight: Weight) -> Tensor:
    if weight.scale is None:
        what = weight.format if weight.format.is_named else weight.values.dtype
        raise ValueError(f"{name}_weight is {what}, and so needs {name}_weight_scale")
    return weight.scale


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., n] -> whole numbers within 127, ties to even, and their [..., 1] scale. In fp32."""
    x = x.float()
    scale = (x.abs().amax(-1, keepdim=True) / 127).clamp(min=_LEAST_SCALE)
    return (x / scale).round(), scale


class _Int8(Format):
    """A8W8: a scale for each output, and one for each token that is found at run time."""

    name = "int8"
    dtype = torch.int8
    quantizes_inputs = True

    def check(self, name: str, weight: Weight) -> None:
        column = [*weight.values.shape[:-1], 1]
        _check_part(f"{name}_weight_scale", _scale_of(name, weight), column, torch.float32)
        _check_in_order(name, weight)
        if weight.inputs > (most := 2**17):  # more could overflow int32
            raise ValueError(f"{name}_weight is int8 and has more than {most} columns")

    def decode(self, weight: Weight) -> Tensor:
        assert weight.scale is not None
        return weight.values * weight.scale

    def encode(self, matrix: Tensor, stored: torch.dtype = torch.float32) -> Weight:
        """With fp32 scales that are exact in the dtype `stored`."""
        least = max(torch.finfo(stored).tiny * torch.finfo(stored).eps, _LEAST_SCALE)
        scale = quantize_rows(matrix)[1].to(stored).clamp(min=least).float()
        return Weight(self, (matrix / scale).round().clamp(-127, 127).to(torch.int8), scale)

    def multiply(self, x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
        assert weight.scale is not None
        codes, scale = quantize_rows(x)
        # Not every device multiplies integers. Up to 2^24, these sums are exactly int32's.
        return F.linear(codes, weight.values.float()) * scale * weight.scale.T


class Grouped(Format):
    """Codes, with a scale for each group of a row's neighbouring codes. Activations stay floats.

    values: uint8 [outputs, inputs * bits / 8], where a byte's low half is the earlier of two codes
    scale: fp32, bf16 or fp16 [outputs, groups], where a group is a multiple of `LEAST_GROUP` codes
    order: int32 [inputs], the input that each column multiplies, if that is not its own

    A code stands for `table[code] * scale`. With `has_zero`, scale is [outputs, groups, 2], with
    each scale before its zero, and a code stands for `(table[code] - zero) * scale`.
    No weight holds one of the `reserved` codes.
    """

    dtype = torch.uint8
    is_named = True

    def __init__(
        self,
        name: str,
        table: Iterable[float],
        has_zero: bool = False,
        reserved: Sequence[int] = (),
    ) -> None:
        self.name, self.table, self.has_zero, self.reserved = name, tuple(table), has_zero, reserved
        self.bits = len(self.table).bit_length() - 1
        self.per_element = 8 // self.bits

    def levels(self, device: torch.device) -> Tensor:
        return torch.tensor(self.table, dtype=torch.float32, device=device)

    def pack(self, codes: Tensor) -> Tensor:
        codes = codes.to(torch.uint8)
        return codes if self.bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4

    def unpack(self, values: Tensor) -> Tensor:
        return values if self.bits == 8 else torch.stack([values & 15, values >> 4], -1).flatten(-2)

    def check(self, name: str, weight: Weight) -> None:
        scale, (*rows, _), inputs = _scale_of(name, weight), weight.values.shape, weight.inputs
        groups = scale.shape[len(rows)] if scale.dim() > len(rows) else 0
        floats = torch.float32, torch.bfloat16, torch.float16
        _check_part(f"{name}_weight_scale", scale, [*rows, groups, *[2] * self.has_zero], *floats)
        if not groups or inputs % (groups * LEAST_GROUP):
            raise ValueError(
                f"{name}_weight_scale has {groups} groups, which do not divide the {inputs} inputs "
                f"of {name}_weight into multiples of {LEAST_GROUP}"
            )
        _check_part(f"{name}_weight_order", weight.order, [*rows[:-1], inputs], torch.int32)

    def encode(self, matrix: Tensor, group: int = _ENCODED_GROUP) -> Weight:
        """With fp32 scales that spread each group over the codes."""
        groups = matrix.float().unflatten(-1, (-1, group))
        usable = (code for code in range(len(self.table)) if code not in self.reserved)
        codes = torch.tensor(sorted(usable, key=self.table.__getitem__), device=matrix.device)
        levels = self.levels(matrix.device)[codes]
        low, high = (
            groups.amin(-1, keepdim=True).clamp(max=0),
            groups.amax(-1, keepdim=True).clamp(min=0),
        )
        reach = high - low if self.has_zero else high.maximum(-low)
        scale = (reach / levels[-1]).clamp(min=_LEAST_SCALE)
        zero = (-low / scale).round() * self.has_zero
        nearest = torch.bucketize(groups / scale + zero, (levels[1:] + levels[:-1]) / 2)
        scale = torch.cat([scale, zero], -1) if self.has_zero else scale[..., 0]
        return Weight(self, self.pack(codes[nearest].flatten(-2)), scale)

    def decode(self, weight: Weight) -> Tensor:
        assert weight.scale is not None
        scale = weight.scale if self.has_zero else weight.scale[..., None]
        levels = self.levels(scale.device)[self.unpack(weight.values).int()]
        levels = levels.unflatten(-1, (scale.shape[-2], -1))
        columns = (levels - scale[..., 1:] if self.has_zero else levels) * scale[..., :1]
        columns = columns.flatten(-2)
        if weight.order is None:
            return columns
        inputs = weight.order.long().clamp(0, weight.inputs - 1)[..., None, :]
        return torch.zeros_like(columns).scatter_add_(-1, inputs.expand_as(columns), columns)


def _minifloats(exponent_bits: int, fraction_bits: int) -> list[float]:
    """By code, where the top bit is the sign and nothing is infinite."""
    bias, steps = (1 << exponent_bits - 1) - 1, 1 << fraction_bits
    sizes = [
        (bool(exponent) + step / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(1 << exponent_bits)
        for step in range(steps)
    ]
    return [*sizes, *(-size for size in sizes)]


FLOAT, INT8 = Format(), _Int8()
# e4m3 has no number in its last code of each sign. The ops take those for 480 and -480.
FP8 = Grouped("fp8", _minifloats(4, 3), reserved=(0x7F, 0xFF))
FP4, INT4 = Grouped("fp4", _minifloats(2, 1)), Grouped("int4", range(-8, 8))
UINT4, UINT8 = Grouped("uint4", range(16), True), Grouped("uint8", range(256), True)
FORMATS = {each.name: each for each in (FLOAT, INT8, FP8, FP4, INT4, UINT4, UINT8)}


def format_of(dtype: torch.dtype, name: str | None = None) -> Format:
    """That of an op's `*_weight` of this dtype, with this `*_weight_format`."""
    if name is None:
        return INT8 if dtype == torch.int8 else FLOAT
    if name not in FORMATS:
        raise ValueError(f"a weight's format must be one of {', '.join(FORMATS)} and is {name!r}")
    return FORMATS[name]


def expert(weight: Weight, index: int | slice) -> Weight:
    """Of a stack of experts."""
    return weight.map(lambda tensor: tensor[index])
