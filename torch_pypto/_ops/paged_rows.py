"""Reading caches that hold one row a position, for the references of DeepSeek's ops."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .operands import Operands
from .selection import top

_CHUNK_POSITIONS = 1 << 16  # over a chunk's tokens, which bounds the rows gathered at once


def sequence_of_tokens(call: Operands) -> Tensor:
    """[tokens]: each one's row in the block tables."""
    tokens = torch.arange(len(call.lengths), device=call.lengths.device)
    if call.query_starts is None:
        return tokens
    return (tokens[:, None] >= call.query_starts[1:-1]).sum(1)


def chunks(tokens: int, positions: int) -> Iterator[slice]:
    step = max(_CHUNK_POSITIONS // positions, 1)
    return (slice(first, first + step) for first in range(0, tokens, step))


def capacity(cache: Tensor, table: Tensor) -> int:
    return cache.shape[1] * table.shape[1]


def slots_of(cache: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    """table: [rows, width]; positions: [rows, n]. Both are clamped."""
    pages, size = cache.shape[:2]
    positions = positions.long().clamp(0, capacity(cache, table) - 1)
    return table.gather(1, positions // size).clamp(0, pages - 1) * size + positions % size


def gather(cache: Tensor, table: Tensor, positions: Tensor, seen: Tensor) -> Tensor:
    """fp32 [rows, n, width], with zeros where not `seen`."""
    slots, size = slots_of(cache, table, positions), cache.shape[1]
    return cache[slots // size, slots % size].float().masked_fill(~seen[..., None], 0)


def softmax(scores: Tensor) -> Tensor:
    """A row that sees nothing gets zeros."""
    return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


def select(
    call: Operands, query: Tensor, weights: Tensor, cache: Tensor, table: Tensor, lengths: Tensor
) -> Tensor:
    """The `top_k` positions by the weighted sum over heads of relu(query . key).

    query: [tokens, index_heads, index_dim]; weights: [tokens, index_heads]; table: by token
    """
    mask, context = call.index_mask, capacity(cache, table)
    context = context if mask is None else min(context, mask.shape[1])
    query, selected = query.to(cache.dtype).float(), []
    for rows in chunks(len(query), context):
        positions = torch.arange(context, device=query.device).expand(len(query[rows]), -1)
        seen = positions < lengths[rows, None]
        products = query[rows] @ gather(cache, table[rows], positions, seen).mT
        scores = (weights[rows, None] @ products.relu())[:, 0]
        scores = scores if mask is None else scores + mask[rows, :context]
        selected.append(top(scores.masked_fill(~seen, -torch.inf), call.top_k, rows.start))
    return torch.cat(selected)
