"""Expands a block of a weight whose codes have a scale for each GROUP of a row's inputs."""

import triton
import triton.language as tl

from .numbers import read


@triton.jit
def _minifloat(codes: tl.tensor, BITS: tl.constexpr, SHIFT: tl.constexpr) -> tl.tensor:
    """The fp16 with the same sign, exponent and fraction, which is too small by a power of two."""
    sign, size = codes >> (BITS - 1), codes & ((1 << (BITS - 1)) - 1)
    return ((sign << 15) | (size << SHIFT)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def expand(
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    weight: tl.tensor,
    stride: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    start: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """fp32 [COLUMNS, DEPTH], from the output `first` and the input `start`, with zeros outside."""
    rows = (first + tl.arange(0, COLUMNS)[:, None]).to(tl.int64)
    if FORMAT == "fp8" or FORMAT == "uint8":
        at = start + tl.arange(0, DEPTH)[None, :]
        codes = tl.load(weight + rows * stride + at, (rows < OUTPUTS) & (at < WIDTH), 0)
    else:
        at = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(weight + rows * stride + at, (rows < OUTPUTS) & (at < WIDTH // 2), 0)
        codes = tl.interleave(pairs & 15, pairs >> 4)

    if FORMAT == "fp8":
        levels = _minifloat(codes.to(tl.int32), 8, 7).to(tl.float32) * 2.0**8
    elif FORMAT == "fp4":
        levels = _minifloat(codes.to(tl.int32), 4, 9).to(tl.float32) * 2.0**14
    elif FORMAT == "int4":
        levels = codes.to(tl.float32) - 8
    else:
        levels = codes.to(tl.float32)

    # A run is the most inputs that always lie within one group.
    RUN: tl.constexpr = (GROUP | DEPTH) & -(GROUP | DEPTH)
    runs = start + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    group, inside = rows * (WIDTH // GROUP) + runs // GROUP, (rows < OUTPUTS) & (runs < WIDTH)
    by_run = tl.reshape(levels, [COLUMNS, DEPTH // RUN, RUN])
    if FORMAT == "uint4" or FORMAT == "uint8":
        by_run -= read(scales + 2 * group + 1, inside)[:, :, None]
        group *= 2
    return tl.reshape(by_run * read(scales + group, inside)[:, :, None], [COLUMNS, DEPTH])
