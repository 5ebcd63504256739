"""What the readers share: checks of a scheme's options, and of a projection's stored tensors."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ...._ops.weights import FP8, INT4, INT8, UINT8, Format
from .files import Stored, Tensors
from .projections import Projection, Scales

Options = Mapping[str, Any]  # from JSON
FLOATS = torch.float32, torch.bfloat16, torch.float16
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def unknown_option(options: Options, free: str, **allowed: Container[object]) -> str | None:
    """The first that has another value than those allowed. `free` lists those that may have any."""
    for key, value in options.items():
        if value is not None and key not in free.split() and value not in allowed.get(key, ()):
            return f"{key}={value!r:.80}"
    return None


def is_size(value: object) -> TypeGuard[int]:
    return type(value) is int and value > 0


def is_block(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(map(is_size, value))


def blocks(size: int, block: int) -> int:
    return -(-size // block)


class Parts(NamedTuple):
    """The tensors under a projection's name. Those that a reader takes are removed."""

    tensors: Tensors
    name: str

    def peek(self, part: str) -> Stored | None:
        return self.tensors.get(f"{self.name}.{part}")

    def drop(self, *parts: str) -> None:
        for part in parts:
            self.tensors.pop(f"{self.name}.{part}", None)

    def take(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Stored:
        """It must have one of the shapes, or be a matrix if none is given."""
        if (found := self.tensors.pop(f"{self.name}.{part}", None)) is None:
            raise ValueError(
                f"{self.name} is quantised, and the checkpoint has no {self.name}.{part}"
            )
        if found.dtype not in dtypes:
            raise ValueError(f"{found.name} is {found.dtype}, and its scheme makes it {dtypes[0]}")
        if found.shape not in shapes if shapes else len(found.shape) != 2 or 0 in found.shape:
            wanted = list(shapes[0]) if shapes else "a matrix"
            raise ValueError(f"{found.name} is {list(found.shape)}, and must be {wanted}")
        return found

    def scales(
        self,
        part: str,
        shape: tuple[int, ...],
        block: tuple[int, ...] | None = None,
        dtypes: tuple[torch.dtype, ...] = FLOATS,
    ) -> Scales:
        """One for each block of a matrix of that shape. By default, for each row or for all."""
        if block is None:
            found = self.peek(part)
            block = shape if found and found.shape in ((), (1,), (1, 1)) else (1, shape[1])
        grid = blocks(shape[0], block[0]), blocks(shape[1], block[1])
        flat = [grid[:1]] * (grid[1] == 1) + [()] * (grid == (1, 1))
        stored = self.take(part, dtypes, grid, *flat)._replace(shape=grid)
        if stored.dtype in (torch.uint8, E8M0):  # powers of two, which bf16 holds exactly
            return Scales(stored._replace(dtype=E8M0).read, torch.bfloat16, grid, *block)
        return Scales(stored.read, stored.dtype, grid, *block)

    def without_zeros(self, part: str, scales: Scales) -> Scales:
        """If zeros are stored, reading the scales checks that they change nothing."""
        if (zeros := self.tensors.pop(f"{self.name}.{part}", None)) is None:
            return scales
        is_alike = math.prod(zeros.shape) == math.prod(scales.grid)

        def read(*index: slice) -> Tensor:
            found = zeros._replace(shape=scales.grid).read(*index) if is_alike else zeros.read()
            if found.float().any():
                raise ValueError(f"{zeros.name} is not zero, and the scheme is not asymmetric")
            return scales.read(*index)

        return replace(scales, read=read)

    def order(self, part: str, inputs: int, group: int) -> Callable[[], Tensor] | None:
        """From each input's group, as act-order stores it. None if those are in order already."""
        stored = self.take(part, (torch.int32, torch.int64), (inputs,))
        groups, in_order = stored.read().long(), torch.arange(inputs, device="cpu") // group
        if torch.equal(groups, in_order):
            return None
        if not torch.equal(groups.sort().values, in_order):
            raise ValueError(f"{stored.name} does not put {group} inputs in each group")
        return lambda: stored.read().argsort(stable=True).int()


def holders(tensors: Tensors, *parts: str) -> Iterator[Parts]:
    """Those with codes under one of these names."""
    for name, stored in list(tensors.items()):
        owner, _, part = name.rpartition(".")
        if part in parts and not stored.is_float:
            yield Parts(tensors, owner)


def with_zeros(scales: Scales, zeros: Callable[[slice, slice], Tensor | int]) -> Scales:
    def read(*index: slice) -> Tensor:
        scale = scales.read(*index).to(scales.dtype)
        zero = torch.as_tensor(zeros(*index), dtype=scales.dtype, device="cpu")
        return torch.stack([scale, zero.expand_as(scale)], -1)

    return replace(scales, read=read)


def packed_zeros(read: Callable[[slice], Tensor], bits: int, outputs: slice) -> Tensor:
    """[outputs, groups]. `read` gives some columns of int32 [groups, n], which hold the zeros of
    neighbouring outputs from the lowest bits up.
    """
    per_word = 32 // bits
    words = read(slice(outputs.start // per_word, blocks(outputs.stop, per_word)))
    codes = (INT4 if bits == 4 else UINT8).unpack(words.flatten().view(torch.uint8))
    return codes.view(len(words), -1)[:, : outputs.stop - outputs.start].T


def bytewise(parts: Parts, form: Format, stored: Stored, scales: Scales) -> Projection:
    """Of [outputs, inputs] with a byte for each code, which is signed if it is an integer."""

    def codes(rows: slice, columns: slice) -> Tensor:
        found = stored.read(rows, columns)
        if form is INT4:
            if found.min() < -8 or found.max() > 7:
                raise ValueError(f"{stored.name} holds codes of more than 4 bits")
            return INT4.pack(found + 8)
        if form is UINT8:
            return found.view(torch.uint8) ^ 0x80
        return found.view(torch.uint8) if form is FP8 else found

    outputs, inputs = stored.shape
    if inputs % form.per_element:
        raise ValueError(f"{stored.name} has {inputs} columns, and 4-bit codes need an even number")
    scales = replace(scales, dtype=torch.float32) if form is INT8 else scales
    return Projection(parts.name, form, outputs, inputs, codes, scales)
