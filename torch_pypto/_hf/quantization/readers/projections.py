"""What a reader makes of a quantised projection: a `Weight` that is read when it is asked for."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...._ops.weights import FP8, LEAST_GROUP, Format, Grouped, Weight

ALL = slice(None)
WORD = 8  # codes. No layout packs more into one element
_CHUNK_CODES = 1 << 20  # that are unpacked at once


def _whole_words(span: range, size: int) -> slice:
    return slice(span.start // WORD * WORD, min(-(-span.stop // WORD) * WORD, size))


class Coding(NamedTuple):
    """What decides a projection's size. Without a `group`, a row has one scale."""

    format: Format
    scale_dtype: torch.dtype
    group: int | None = None
    has_order: bool = False


Expected = Callable[[str], Coding | None]  # None for a projection that stays in floating point


@dataclass(frozen=True)
class Scales:
    """One for each block of `rows` by `columns` codes, of which the last may be short.

    `read(down, across)` gives that part of their `grid`, or [..., 2] with zeros. `down` starts at
    a multiple of `WORD`, and stops at one or at the end.
    """

    read: Callable[[slice, slice], Tensor]
    dtype: torch.dtype
    grid: tuple[int, ...]
    rows: int
    columns: int


@dataclass(frozen=True)
class Projection:
    """`codes(rows, columns)` gives that part of `values`, with its columns in the inputs' order.

    Both of its slices start at a multiple of `WORD`, and stop at one or at the end.
    """

    name: str  # in the files
    format: Format
    outputs: int
    inputs: int
    codes: Callable[[slice, slice], Tensor]
    scales: Scales
    order: Callable[[], Tensor] | None = None
    # For a bias that is no tensor of its own, and may turn out to be zero.
    bias: Callable[[], Tensor | None] | None = None
    # An order can be moved to the outputs of the projections before: these are its two ends.
    has_sorted_inputs: bool = False
    row_order: Callable[[], Tensor] | None = None

    @property
    def has_order(self) -> bool:
        return self.order is not None and not self.has_sorted_inputs

    def weight_order(self) -> Tensor:
        if self.order and self.has_order:
            return self.order()
        return torch.arange(self.inputs, dtype=torch.int32, device="cpu")

    def group(self, columns: slice = ALL) -> int:
        """How many of these columns have each scale, once a short block is evened out."""
        span, block = range(self.inputs)[columns], self.scales.columns
        is_in_one = span.start // block == (span.stop - 1) // block
        return len(span) if is_in_one else math.gcd(block, span.start, span.stop)

    def fits(self, columns: slice = ALL) -> bool:
        """Whether the ops take these columns as codes."""
        return not isinstance(self.format, Grouped) or self.group(columns) % LEAST_GROUP == 0

    def checked_scales(self, down: slice = ALL, across: slice = ALL) -> Tensor:
        """That part of their grid."""
        (height, width), dtype = self.scales.grid, self.scales.dtype
        rows, columns = range(height)[down], range(width)[across]
        whole = _whole_words(rows, height)
        scales = self.scales.read(whole, slice(columns.start, columns.stop)).to(dtype)
        if not torch.stack(scales.aminmax()).isfinite().all():
            raise ValueError(f"the scale of {self.name} is not all finite floats")
        return scales[rows.start - whole.start : rows.stop - whole.start]

    def scale(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        outputs = self.row_order() if self.row_order else torch.arange(self.outputs, device="cpu")
        inputs = torch.arange(self.inputs, device="cpu")[columns][:: self.group(columns)]
        down, across = outputs[rows] // self.scales.rows, inputs // self.scales.columns
        top, left = int(down.min()), int(across[0])
        scales = self.checked_scales(
            slice(top, int(down.max()) + 1), slice(left, int(across[-1]) + 1)
        )
        if len(across) > scales.shape[1]:
            scales = scales.index_select(1, across - left)
        return scales.index_select(0, down - top)

    def _chunks(self, rows: slice) -> Iterator[tuple[range, slice]]:
        """Some of the rows, and their place among all of those."""
        span, step = range(self.outputs)[rows], max(_CHUNK_CODES // self.inputs // WORD, 1) * WORD
        for start in range(0, len(span), step):
            yield span[start : start + step], slice(start, start + step)

    def _read_codes(self, rows: range, columns: range, order: Tensor | None) -> Tensor:
        form, down = self.format, _whole_words(rows, self.outputs)
        across = _whole_words(columns if order is None else range(self.inputs), self.inputs)
        values = self.codes(down, across)[rows.start - down.start : rows.stop - down.start]
        if order is not None and isinstance(form, Grouped):
            values = form.pack(form.unpack(values).gather(1, order.expand(len(values), -1)))
        if form is FP8 and (values.max() == 0xFF or values.view(torch.int8).max() == 0x7F):
            raise ValueError(f"{self.name} holds FP8's code for NaN")
        start, stop = (
            (x - across.start) // form.per_element for x in (columns.start, columns.stop)
        )
        return values[:, start:stop]

    def values(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        span, order = range(self.inputs)[columns], self.order().long() if self.order else None
        shape = len(range(self.outputs)[rows]), len(span) // self.format.per_element
        values = torch.empty(shape, dtype=self.format.dtype, device="cpu")
        wanted = self.row_order()[rows] if self.row_order else None
        for chunk, place in self._chunks(rows if wanted is None else ALL):
            codes = self._read_codes(chunk, span, order)
            if wanted is None:
                values[place] = codes
            else:
                here = (chunk.start <= wanted) & (wanted < chunk.stop)
                values[here] = codes[wanted[here] - chunk.start]
        return values

    def read(self, rows: slice = ALL) -> Weight:
        """Without its bias. `format.decode` takes it even where it does not fit the ops."""
        order = self.weight_order() if self.has_order else None
        return Weight(self.format, self.values(rows), self.scale(rows), None, order)

    def matrix(self, rows: slice = ALL, columns: slice = ALL) -> Tensor:
        """The fp32 numbers that the codes stand for."""
        weight = self.read(rows)
        assert weight.scale is not None
        shape = len(weight.values), len(range(self.inputs)[columns])
        matrix = torch.empty(shape, dtype=torch.float32, device="cpu")
        for _, place in self._chunks(rows):
            part = weight._replace(values=weight.values[place], scale=weight.scale[place])
            matrix[place] = self.format.decode(part)[:, columns]
        return matrix
