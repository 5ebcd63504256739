"""Gated DeltaNet between its projections. A program walks one sequence's tokens in order.

`z`, `b` and `a` are [tokens, KEY_HEADS, what belongs to that key head], and like the caches are
followed by their strides. A slot outside the caches reads zeros, and writes nothing.
"""

import triton
import triton.language as tl

from .numbers import clamp, read, sigmoid, write

_LENGTH_EPS = tl.constexpr(1e-6)


@triton.jit
def _tokens(starts: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where this program's sequence starts and stops."""
    start, stop = tl.program_id(0), tl.program_id(0) + 1
    if starts is not None:
        start, stop = clamp(tl.load(starts + start), tokens), clamp(tl.load(starts + stop), tokens)
    return start, stop


@triton.jit
def _target(states_to: tl.tensor, left: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """The slot for the state with `left` tokens of this program's sequence to go."""
    slot = tl.load(states_to + tl.program_id(0) * KEPT + tl.minimum(left, KEPT - 1))
    return tl.where(left < KEPT, slot.to(tl.int64), -1)


@triton.jit
def _taps(first: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return (
        read(first, inside),
        read(first + 1, inside),
        read(first + 2, inside),
        read(first + 3, inside),
    )


@triton.jit(do_not_specialize=["tokens", "slots"])
def convolve(
    projected: tl.tensor,
    token_stride: tl.tensor,
    kernel: tl.tensor,
    cache: tl.tensor,
    cache_slot: tl.tensor,
    cache_channel: tl.tensor,
    mixed: tl.tensor,
    starts: tl.tensor,
    states_from: tl.tensor,
    states_to: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    KEPT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PACKED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Four taps, and SiLU. kernel: [channels, 4]; mixed: [tokens, channels]

    Queries and keys get length one. Grid: (sequences, the heads of queries, keys and values)
    """
    part, lanes = tl.program_id(1), tl.arange(0, LANES)
    head, channels = part - 2 * KEY_HEADS, KEY_HEADS * (2 * KEY_DIM + GROUP * VALUE_DIM)
    channel = tl.where(head < 0, part * KEY_DIM, 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM)
    column, inside = channel, lanes < tl.where(head < 0, KEY_DIM, VALUE_DIM)
    if PACKED:
        column = (
            tl.where(head < 0, part % KEY_HEADS, head // GROUP) * 2 * (KEY_DIM + GROUP * VALUE_DIM)
        )
        column += tl.where(
            head < 0, part // KEY_HEADS * KEY_DIM, 2 * KEY_DIM + head % GROUP * VALUE_DIM
        )
    w0, w1, w2, w3 = _taps(kernel + channel * 4 + lanes * 4, inside)
    source = tl.load(states_from + tl.program_id(0)).to(tl.int64)
    x1 = tl.zeros([LANES], tl.float32)
    x2, x3 = x1, x1
    if (source >= 0) & (source < slots):
        old = cache + source * cache_slot + channel * cache_channel + lanes * cache_channel
        _, x1, x2, x3 = _taps(old, inside)
    start, stop = _tokens(starts, tokens)
    for step in range(stop - start):
        token = (start + step).to(tl.int64)
        x0, x1, x2, x3 = x1, x2, x3, read(projected + token * token_stride + column + lanes, inside)
        y = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
        y *= sigmoid(y)
        y *= tl.where(head < 0, tl.rsqrt(tl.sum(y * y) + _LENGTH_EPS), 1.0)
        tl.store(mixed + token * channels + channel + lanes, y, inside)
        target = _target(states_to, stop - start - 1 - step, KEPT)
        if (target >= 0) & (target < slots):
            new = cache + target * cache_slot + channel * cache_channel + lanes * cache_channel
            write(new, x0, inside)
            write(new + 1, x1, inside)
            write(new + 2, x2, inside)
            write(new + 3, x3, inside)


@triton.jit(do_not_specialize=["tokens", "slots"])
def delta_rule(
    mixed: tl.tensor,
    b: tl.tensor,
    b_token: tl.tensor,
    b_head: tl.tensor,
    a: tl.tensor,
    a_token: tl.tensor,
    a_head: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    cache: tl.tensor,
    cache_slot: tl.tensor,
    cache_head: tl.tensor,
    cache_row: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    starts: tl.tensor,
    states_from: tl.tensor,
    states_to: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    KEPT: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """mixed: [tokens, channels]; out: [tokens, value heads, VALUE_DIM]

    A state's columns do not depend on each other. Grid: (sequences, value heads, blocks of COLUMNS)
    """
    head, first = tl.program_id(1), tl.program_id(2) * COLUMNS
    key_head, values = head // GROUP, KEY_HEADS * GROUP * VALUE_DIM
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    is_row, is_column = rows < KEY_DIM, first + columns < VALUE_DIM
    corner, block = cache + head * cache_head + first, rows[:, None] * cache_row + columns[None, :]
    inside = (rows[:, None] < KEY_DIM) & (first + columns[None, :] < VALUE_DIM)
    rate, bias = (
        tl.exp(tl.load(a_log + head).to(tl.float32)),
        tl.load(dt_bias + head).to(tl.float32),
    )
    source = tl.load(states_from + tl.program_id(0)).to(tl.int64)
    state = tl.zeros([ROWS, COLUMNS], tl.float32)
    if (source >= 0) & (source < slots):
        state = read(corner + source * cache_slot + block, inside)
    start, stop = _tokens(starts, tokens)
    for step in range(stop - start):
        token = (start + step).to(tl.int64)
        row = mixed + token * (2 * KEY_HEADS * KEY_DIM + values)
        query = read(row + key_head * KEY_DIM + rows, is_row)[:, None]
        key = read(row + (KEY_HEADS + key_head) * KEY_DIM + rows, is_row)[:, None]
        value = read(row + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + first + columns, is_column)
        beta = tl.load(b + token * b_token + key_head * b_head + head % GROUP).to(tl.float32)
        dt = tl.load(a + token * a_token + key_head * a_head + head % GROUP).to(tl.float32) + bias
        state *= tl.exp(-rate * (tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt)))))
        state += key * ((value - tl.sum(key * state, 0)) * sigmoid(beta))[None, :]
        y = tl.sum(query * state, 0) * scale
        tl.store(out + token * values + head * VALUE_DIM + first + columns, y, is_column)
        target = _target(states_to, stop - start - 1 - step, KEPT)
        if (target >= 0) & (target < slots):
            tl.store(corner + target * cache_slot + block, state, inside)


@triton.jit
def gated_norm(
    x: tl.tensor,
    z: tl.tensor,
    z_token: tl.tensor,
    z_head: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """x, out: [tokens, KEY_HEADS, GROUP, VALUE_DIM]. Grid: (tokens, GROUP)"""
    token, within = tl.program_id(0).to(tl.int64), tl.program_id(1) * VALUE_DIM
    row, lanes = token * KEY_HEADS * GROUP * VALUE_DIM + within, tl.arange(0, LANES)[None, :]
    for start in range(0, KEY_HEADS, BLOCK):
        heads = start + tl.arange(0, BLOCK)[:, None]
        block, inside = heads * GROUP * VALUE_DIM + lanes, (heads < KEY_HEADS) & (lanes < VALUE_DIM)
        y = read(x + row + block, inside)
        y *= tl.rsqrt(tl.sum(y * y, 1) / VALUE_DIM + eps)[:, None] * read(
            norm + lanes, lanes < VALUE_DIM
        )
        gate = read(z + token * z_token + within + heads * z_head + lanes, inside)
        write(out + row + block, y * gate * sigmoid(gate), inside)
