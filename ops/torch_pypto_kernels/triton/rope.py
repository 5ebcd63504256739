"""From a token's projections to its query and its rows in the cache."""

import triton
import triton.language as tl

from .numbers import read, write


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    head_stride: tl.tensor,
    norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    centre: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """source: [HEADS, HEAD_DIM], in rows of STRIDE. Without `norm` and `cos`, a copy."""
    pairs, rest = tl.arange(0, LANES // 2)[None, :], ROPE_DIM + tl.arange(0, LANES)[None, :]
    is_pair, is_rest = pairs < ROPE_DIM // 2, rest < HEAD_DIM
    if INTERLEAVED:
        low, high = 2 * pairs, 2 * pairs + 1
    else:
        low, high = pairs, pairs + ROPE_DIM // 2
    for start in range(0, HEADS, BLOCK):
        heads = start + tl.arange(0, BLOCK)[:, None]
        inside = (heads < HEADS) & is_pair
        a = read(source + heads * STRIDE + low, inside)
        b = read(source + heads * STRIDE + high, inside)
        squares = tl.sum(a * a + b * b, 1)
        if ROPE_DIM < HEAD_DIM:
            plain = read(source + heads * STRIDE + rest, (heads < HEADS) & is_rest)
            squares += tl.sum(plain * plain, 1)
        if norm is not None:
            factor = tl.rsqrt(squares / HEAD_DIM + eps)[:, None]
            a = a * factor * (read(norm + low, is_pair) + centre)
            b = b * factor * (read(norm + high, is_pair) + centre)
            if ROPE_DIM < HEAD_DIM:
                plain = plain * factor * (read(norm + rest, is_rest) + centre)
        if cos is not None:
            a, b = (
                a * read(cos + low, is_pair) - b * read(sin + low, is_pair),
                b * read(cos + high, is_pair) + a * read(sin + high, is_pair),
            )
        write(target + heads.to(tl.int64) * head_stride + low, a, inside)
        write(target + heads.to(tl.int64) * head_stride + high, b, inside)
        if ROPE_DIM < HEAD_DIM:
            write(
                target + heads.to(tl.int64) * head_stride + rest, plain, (heads < HEADS) & is_rest
            )


@triton.jit(do_not_specialize=["pages", "page_size"])
def rope_cache(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    slots: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    key_page: tl.tensor,
    key_token: tl.tensor,
    key_head: tl.tensor,
    values: tl.tensor,
    value_page: tl.tensor,
    value_token: tl.tensor,
    value_head: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    centre: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """q: [tokens, HEADS, Q_STRIDE]; query: [tokens, HEADS, HEAD_DIM]. Grid: (tokens, 2)

    k, v: [tokens, KV_HEADS, HEAD_DIM]; cos, sin: [tokens, ROPE_DIM]
    Each cache is followed by its strides. A slot outside the cache writes nothing.
    """
    token = tl.program_id(0).to(tl.int64)
    cos_row, sin_row = cos + token * ROPE_DIM, sin + token * ROPE_DIM
    q_row, kv_row = token * HEADS, token * KV_HEADS * HEAD_DIM
    slot = tl.load(slots + token).to(tl.int64)
    page, offset = slot // page_size, slot % page_size
    if tl.program_id(1) == 0:
        _rotate(
            q + q_row * Q_STRIDE, query + q_row * HEAD_DIM, HEAD_DIM,
            q_norm, cos_row, sin_row, centre, eps,
            HEADS, Q_STRIDE, HEAD_DIM, ROPE_DIM, INTERLEAVED, BLOCK, LANES,
        )  # fmt: skip
    elif (slot >= 0) & (page < pages):
        key = keys + page * key_page + offset * key_token
        value = values + page * value_page + offset * value_token
        _rotate(
            k + kv_row, key, key_head, k_norm, cos_row, sin_row, centre, eps,
            KV_HEADS, HEAD_DIM, HEAD_DIM, ROPE_DIM, INTERLEAVED, BLOCK, LANES,
        )  # fmt: skip
        _rotate(
            v + kv_row, value, value_head, None, None, None, centre, eps,
            KV_HEADS, HEAD_DIM, HEAD_DIM, HEAD_DIM, False, BLOCK, LANES,
        )  # fmt: skip
