"""Projections by `[out, in]` weights. A program makes ROWS tokens by COLUMNS outputs.

Each takes its input as `codes` [tokens, WIDTH] and `scales` [tokens] for weights whose FORMAT is
"int8", and else as `x` [tokens, WIDTH]. With ROWS = 1 it applies an RMSNorm too, whose gain is
`centre + norm`. GROUP is 0 unless the format has groups.
Grid: (tiles of tokens * tiles of outputs,), with the tiles that share weights side by side.
"""

import triton
import triton.language as tl

from .codes import expand
from .numbers import dot, narrow, read, write


@triton.jit
def _place(tokens: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first token, and its tile of outputs."""
    tiles = (tokens + ROWS - 1) // ROWS
    return tl.program_id(0) % tiles * ROWS, tl.program_id(0) // tiles


@triton.jit
def _block(
    matrix: tl.tensor,
    stride: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers of a block, and which lie inside the matrix."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    corner = matrix + row.to(tl.int64) * stride + column
    return corner + rows * stride + columns, (row + rows < height) & (column + columns < width)


@triton.jit
def _put(
    out: tl.tensor,
    y: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
) -> None:
    target, inside = _block(out, OUTPUTS, token, first, tokens, OUTPUTS, y.shape[0], y.shape[1])
    write(target, y, inside)


@triton.jit
def _inputs(order: tl.tensor, at: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Those that the weight's columns `at` multiply."""
    if order is not None:
        at = tl.minimum(tl.maximum(tl.load(order + at, at < WIDTH, 0), 0), WIDTH - 1)
    return at


@triton.jit
def _project(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    norm: tl.tensor,
    centre: tl.tensor,
    eps: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    weight: tl.tensor,
    stride: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    token: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """fp32 [ROWS, COLUMNS], from `token` and the output `first` on."""
    outputs = first + tl.arange(0, COLUMNS)
    if ROWS == 1:
        # A matrix unit would pad the token to 16. The norm's factor is a scalar, so it can wait.
        sums, squares = tl.zeros([COLUMNS, DEPTH], tl.float32), tl.zeros([DEPTH], tl.float32)
        for start in range(0, WIDTH, DEPTH):
            at = start + tl.arange(0, DEPTH)
            inputs = _inputs(order, at, WIDTH)
            vector = read(x + token * WIDTH + inputs, at < WIDTH)
            if norm is not None:
                own = vector if order is None else read(x + token * WIDTH + at, at < WIDTH)
                squares += own * own
                vector *= read(norm + inputs, at < WIDTH) + centre
            if GROUP:
                w = expand(
                    FORMAT, GROUP, weight, stride, weight_scale,
                    first, start, OUTPUTS, WIDTH, COLUMNS, DEPTH,
                )  # fmt: skip
            else:
                w, inside = _block(weight, stride, first, start, OUTPUTS, WIDTH, COLUMNS, DEPTH)
                w = read(w, inside)
            sums += w * vector[None, :]
        y = tl.sum(sums, 1)[None, :]
        if norm is not None:
            y *= tl.rsqrt(tl.sum(squares) / WIDTH + eps)
    else:
        if FORMAT == "int8":
            source, y = codes, tl.zeros([ROWS, COLUMNS], tl.int32)
        else:
            source, y = x, tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in tl.range(0, WIDTH, DEPTH, num_stages=4):
            a, real = _block(source, WIDTH, token, start, tokens, WIDTH, ROWS, DEPTH)
            if order is not None:
                at = start + tl.arange(0, DEPTH)
                a += (_inputs(order, at, WIDTH) - at)[None, :]
            if GROUP:
                w = expand(
                    FORMAT, GROUP, weight, stride, weight_scale,
                    first, start, OUTPUTS, WIDTH, COLUMNS, DEPTH,
                )  # fmt: skip
                exact, w = w, narrow(w, x.dtype.element_ty)
            else:
                w, inside = _block(weight, stride, first, start, OUTPUTS, WIDTH, COLUMNS, DEPTH)
                w = tl.load(w, inside, 0.0)
            a = tl.load(a, real, 0.0)
            y = dot(a, tl.trans(w), y)
            if GROUP and w.dtype == tl.bfloat16:  # which holds too little of a code times its scale
                y = dot(a, tl.trans(narrow(exact - w.to(tl.float32), tl.bfloat16)), y)
        if FORMAT == "int8":
            rows = token + tl.arange(0, ROWS)
            y = y.to(tl.float32) * read(scales + rows, rows < tokens)[:, None]
            y *= read(weight_scale + outputs, outputs < OUTPUTS)[None, :]
    if bias is not None:
        y += read(bias + outputs, outputs < OUTPUTS)[None, :]
    return y


@triton.jit
def linear(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    norm: tl.tensor,
    centre: tl.tensor,
    eps: tl.tensor,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    weight: tl.tensor,
    stride: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    order: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """residual, out: [tokens, OUTPUTS]"""
    token, tile = _place(tokens, ROWS)
    first = tile * COLUMNS
    y = _project(
        x, codes, scales, norm, centre, eps,
        FORMAT, GROUP, weight, stride, weight_scale, bias, order,
        token, tokens, first, OUTPUTS, WIDTH, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    if residual is not None:
        source, inside = _block(residual, OUTPUTS, token, first, tokens, OUTPUTS, ROWS, COLUMNS)
        y += read(source, inside)
    _put(out, y, token, tokens, first, OUTPUTS)


@triton.jit
def swiglu(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    norm: tl.tensor,
    centre: tl.tensor,
    eps: tl.tensor,
    GATE_FORMAT: tl.constexpr,
    GATE_GROUP: tl.constexpr,
    gate_weight: tl.tensor,
    gate_stride: tl.tensor,
    gate_scale: tl.tensor,
    gate_bias: tl.tensor,
    gate_order: tl.tensor,
    UP_FORMAT: tl.constexpr,
    UP_GROUP: tl.constexpr,
    up_weight: tl.tensor,
    up_stride: tl.tensor,
    up_scale: tl.tensor,
    up_bias: tl.tensor,
    up_order: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """out: [tokens, OUTPUTS]"""
    token, tile = _place(tokens, ROWS)
    first = tile * COLUMNS
    gate = _project(
        x, codes, scales, norm, centre, eps,
        GATE_FORMAT, GATE_GROUP, gate_weight, gate_stride, gate_scale, gate_bias, gate_order,
        token, tokens, first, OUTPUTS, WIDTH, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    up = _project(
        x, codes, scales, norm, centre, eps,
        UP_FORMAT, UP_GROUP, up_weight, up_stride, up_scale, up_bias, up_order,
        token, tokens, first, OUTPUTS, WIDTH, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip
    _put(out, gate / (1 + tl.exp(-gate)) * up, token, tokens, first, OUTPUTS)


@triton.jit
def qkv(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    norm: tl.tensor,
    centre: tl.tensor,
    eps: tl.tensor,
    Q_FORMAT: tl.constexpr,
    Q_GROUP: tl.constexpr,
    q_weight: tl.tensor,
    q_stride: tl.tensor,
    q_scale: tl.tensor,
    q_bias: tl.tensor,
    q_order: tl.tensor,
    K_FORMAT: tl.constexpr,
    K_GROUP: tl.constexpr,
    k_weight: tl.tensor,
    k_stride: tl.tensor,
    k_scale: tl.tensor,
    k_bias: tl.tensor,
    k_order: tl.tensor,
    V_FORMAT: tl.constexpr,
    V_GROUP: tl.constexpr,
    v_weight: tl.tensor,
    v_stride: tl.tensor,
    v_scale: tl.tensor,
    v_bias: tl.tensor,
    v_order: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    tokens: tl.tensor,
    Q_WIDTH: tl.constexpr,
    K_WIDTH: tl.constexpr,
    V_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """q: [tokens, Q_WIDTH]; k: [tokens, K_WIDTH]; v: [tokens, V_WIDTH]. Their tiles go in turn."""
    token, tile = _place(tokens, ROWS)
    k_tile = tile - (Q_WIDTH + COLUMNS - 1) // COLUMNS
    v_tile = k_tile - (K_WIDTH + COLUMNS - 1) // COLUMNS
    if k_tile < 0:
        y = _project(
            x, codes, scales, norm, centre, eps,
            Q_FORMAT, Q_GROUP, q_weight, q_stride, q_scale, q_bias, q_order,
            token, tokens, tile * COLUMNS, Q_WIDTH, WIDTH, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
        _put(q, y, token, tokens, tile * COLUMNS, Q_WIDTH)
    if (k_tile >= 0) & (v_tile < 0):
        y = _project(
            x, codes, scales, norm, centre, eps,
            K_FORMAT, K_GROUP, k_weight, k_stride, k_scale, k_bias, k_order,
            token, tokens, k_tile * COLUMNS, K_WIDTH, WIDTH, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
        _put(k, y, token, tokens, k_tile * COLUMNS, K_WIDTH)
    if v_tile >= 0:
        y = _project(
            x, codes, scales, norm, centre, eps,
            V_FORMAT, V_GROUP, v_weight, v_stride, v_scale, v_bias, v_order,
            token, tokens, v_tile * COLUMNS, V_WIDTH, WIDTH, ROWS, COLUMNS, DEPTH,
        )  # fmt: skip
        _put(v, y, token, tokens, v_tile * COLUMNS, V_WIDTH)
