"""What a projection takes in: rows that are normalised, and then rounded or quantised."""

import triton
import triton.language as tl

from .numbers import nearest, read, write


@triton.jit
def _normed(
    x: tl.tensor,
    norm: tl.tensor,
    centre: tl.tensor,
    bias: tl.tensor,
    factor: tl.tensor,
    at: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    y = read(x + at, at < WIDTH)
    if norm is not None:
        y = y * factor * (read(norm + at, at < WIDTH) + centre)
    if bias is not None:
        y += read(bias + at, at < WIDTH)
    return y


@triton.jit
def prepare_rows(
    x: tl.tensor,
    norm: tl.tensor,
    centre: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    rounded: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """x, rounded, codes: [tokens, WIDTH]; factors, scales: [tokens]. Grid: (tokens,)

    The norm's gain is `centre + norm`, times the token's factor.
    """
    token = tl.program_id(0).to(tl.int64)
    row, lanes = x + token * WIDTH, tl.arange(0, BLOCK)
    factor = 1.0
    if norm is not None:
        squares = tl.zeros([BLOCK], tl.float32)
        for start in range(0, WIDTH, BLOCK):
            y = read(row + start + lanes, start + lanes < WIDTH)
            squares += y * y
        factor = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
        if factors is not None:
            factor *= tl.load(factors + token)

    peaks, poison = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + lanes
        y = _normed(row, norm, centre, bias, factor, at, WIDTH)
        peaks = tl.maximum(peaks, tl.abs(y))
        poison += y * 0.0  # a maximum skips NaN, and a code cannot hold it
        if rounded is not None:
            write(rounded + token * WIDTH + at, y, at < WIDTH)

    if codes is not None:
        # On CUDA `/` is approximate, which would change a code at a tie. triton-ascend's
        # compiler crashes on `div_rn` of a scalar.
        scale = tl.maximum(tl.max(tl.div_rn(peaks, 127.0)), 1e-30)
        tl.store(scales + token, scale + tl.sum(poison))
        for start in range(0, WIDTH, BLOCK):
            at = start + lanes
            y = nearest(tl.div_rn(_normed(row, norm, centre, bias, factor, at, WIDTH), scale))
            tl.store(codes + token * WIDTH + at, y.to(tl.int8), at < WIDTH)
