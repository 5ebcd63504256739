"""Paged attention with a running softmax. A decode step is split over the context.

A program's rows share their keys: in a decode step they are the heads of one token's group, and in
a prefill they are one head of a sequence's tokens.
"""

import triton
import triton.language as tl

from .numbers import clamp, dot, narrow, read, sigmoid, write

# Where the running maximum starts. With -inf, a row that sees nothing would be inf - inf.
_LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _tile_of_tokens(
    starts: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, first token and count of tokens.

    Sequence s has the programs from starts[s] // ROWS + s on, which are enough wherever it starts.
    """
    tile, sequence = tl.program_id(0), 0
    for later in range(1, sequences):
        begun = clamp(tl.load(starts + later), tokens) // ROWS + later <= tile
        sequence = tl.where(begun, later, sequence)
    start = clamp(tl.load(starts + sequence), tokens)
    stop = clamp(tl.load(starts + sequence + 1), tokens)
    token = clamp(start + (tile - start // ROWS - sequence) * ROWS, tokens)
    return sequence, token, clamp(stop - token, ROWS)


@triton.jit(
    do_not_specialize=["tokens", "sequences", "pages", "page_size", "table_width", "context"]
)
def attend(
    query: tl.tensor,
    keys: tl.tensor,
    key_page: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    values: tl.tensor,
    value_page: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    mask: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    table_width: tl.tensor,
    context: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """query: [tokens, HEADS, HEAD_DIM]; mask: [tokens, context]; out: [splits, *query's shape]

    Grid: (tokens, KV heads, splits), or with `starts` (tokens // ROWS + sequences, HEADS, 1).
    With `peaks` and `totals` [splits, tokens, HEADS], `out` is left for `merge` to divide and gate.
    gates: [tokens, HEADS, 2, HEAD_DIM], whose second halves are the logits of the output's gates.
    """
    rows, steps, lanes = tl.arange(0, ROWS), tl.arange(0, BLOCK), tl.arange(0, LANES)[None, :]
    most = tl.minimum(table_width * page_size, context)
    if starts is None:
        sequence, token, count = tl.program_id(0), tl.program_id(0), GROUP
        head, row_stride = tl.program_id(1) * GROUP, HEAD_DIM
        length = clamp(tl.load(lengths + token), 2**30)
        begin, end = length - WINDOW, length
    else:
        sequence, token, count = _tile_of_tokens(starts, sequences, tokens, ROWS)
        head, row_stride = tl.program_id(1), HEADS * HEAD_DIM
        # Ascend's vector unit compares floats, and would take integers one at a time.
        length = read(lengths + token + rows, rows < count)
        begin = tl.min(tl.where(length > 0, length, 2.0**30)).to(tl.int32) - WINDOW
        end = tl.minimum(tl.max(length), 2.0**30).to(tl.int32)
    begin, end = clamp(begin if WINDOW else 0, most), clamp(end, most)

    row = token.to(tl.int64) * HEADS + head
    block = rows[:, None] * row_stride + lanes
    inside = (rows[:, None] < count) & (lanes < HEAD_DIM)
    q = tl.load(query + row * HEAD_DIM + block, inside, 0.0)
    kv_head = (head // GROUP).to(tl.int64)

    # The context goes by in chunks of at most BLOCK positions, none of which crosses a page.
    per_page = (page_size + BLOCK - 1) // BLOCK
    first = begin // page_size * per_page + begin % page_size // BLOCK
    last = end // page_size * per_page + (end % page_size + BLOCK - 1) // BLOCK
    last = tl.where(begin < end, last, first)
    share = (last - first + tl.num_programs(2) - 1) // tl.num_programs(2)
    first += tl.program_id(2) * share

    peak, total = tl.full([ROWS], _LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, LANES], tl.float32)
    for chunk in range(first, tl.minimum(first + share, last)):
        entry = chunk // per_page
        page = clamp(tl.load(table + sequence * table_width + entry), pages - 1).to(tl.int64)
        origin, stop = entry * page_size, tl.minimum((chunk % per_page + 1) * BLOCK, page_size)
        position = tl.maximum(origin + chunk % per_page * BLOCK, begin)
        size, offset = tl.minimum(origin + stop, end) - position, (position - origin).to(tl.int64)
        held = (steps[:, None] < size) & (lanes < HEAD_DIM)
        key = keys + page * key_page + offset * key_token + kv_head * key_head
        value = values + page * value_page + offset * value_token + kv_head * value_head
        k = tl.load(key + steps[:, None] * key_token + lanes, held, 0.0)
        v = tl.load(value + steps[:, None] * value_token + lanes, held, 0.0)

        scores = dot(q, tl.trans(k), tl.zeros([ROWS, BLOCK], tl.float32)) * scale
        seen = steps.to(tl.float32)[None, :] < size
        if mask is not None:
            added = mask + token.to(tl.int64) * context + position + steps[None, :]
            if starts is None:
                scores += read(added, steps[None, :] < size)
            else:
                is_given = (rows[:, None] < count) & (steps[None, :] < size)
                scores += read(added + rows[:, None] * context, is_given)
        if starts is not None:
            distance = length[:, None] - (position + steps).to(tl.float32)[None, :]
            seen = seen & (distance > 0)
            if WINDOW:
                seen = seen & (distance <= WINDOW)
        scores = tl.where(seen, scores, float("-inf"))

        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 1)
        mixed = dot(narrow(weights, v.dtype), v, mixed * fade[:, None])

    if peaks is None:
        mixed /= tl.where(total == 0, 1.0, total)[:, None]
        if gates is not None:
            logits = gates + (2 * row + 1) * HEAD_DIM + rows[:, None] * 2 * row_stride + lanes
            mixed *= sigmoid(read(logits, inside))
    else:
        row += tl.program_id(2) * tokens * HEADS
        tl.store(peaks + row + rows, peak, rows < count)
        tl.store(totals + row + rows, total, rows < count)
    write(out + row * HEAD_DIM + block, mixed, inside)


@triton.jit
def merge(
    gates: tl.tensor,
    parts: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """parts: [SPLITS, rows, HEAD_DIM]; peaks, totals: [SPLITS, rows]. Grid: (rows,)"""
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    at = tl.arange(0, SPLITS) * tl.num_programs(0) + row
    peak = tl.load(peaks + at)
    fade = tl.exp(peak - tl.max(peak))
    total = tl.sum(tl.load(totals + at) * fade)
    part = read(parts + at[:, None] * HEAD_DIM + lanes[None, :], lanes[None, :] < HEAD_DIM)
    mixed = tl.sum(part * fade[:, None], 0) / tl.where(total == 0, 1.0, total)
    if gates is not None:
        mixed *= sigmoid(read(gates + (2 * row + 1) * HEAD_DIM + lanes, lanes < HEAD_DIM))
    write(out + row * HEAD_DIM + lanes, mixed, lanes < HEAD_DIM)
