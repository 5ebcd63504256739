"""Caches that hold one row a position, and choices of their rows, as the kernels take them."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_pypto_kernels.ascend.selection import INDEX_CHUNK, MOST_SELECTED, selection_width
from torch_pypto_kernels.ascend.spec import MOST_ELEMENTS

from ..._ops.operands import Operands
from ..._ops.paged_rows import capacity, slots_of
from .buckets import padded

_MOST_ROWS = 1 << 24  # a row's number passes through fp32


def declines(call: Operands) -> str | None:
    for name, cache in call.tensors().items():
        if not name.endswith("_cache"):
            continue
        pages, page_size, width = cache.shape
        if not cache.is_contiguous():
            return f"{name} is not contiguous"
        if width % 16:
            return f"{name} is {width} wide, which is not a multiple of 16"
        if pages * page_size > (most := min(_MOST_ROWS, MOST_ELEMENTS // width)):
            return f"{name} has more than {most:,} slots"
    if call.top_k > MOST_SELECTED:
        return f"top_k is {call.top_k}, and the PyPTO kernels take {MOST_SELECTED}"
    if call.selected is not None and (count := call.selected.shape[1]) > MOST_SELECTED:
        return f"selected has {count} columns, and the PyPTO kernels take {MOST_SELECTED}"
    return None


def written_rows(slots: Tensor, cache: Tensor, rows: int) -> Tensor:
    """int32 [rows, 1], negative for padding and for a slot outside the cache."""
    slots = slots.where(slots < cache.shape[0] * cache.shape[1], -1)
    return padded(slots.int(), rows, -1)[:, None]


def widened(x: Tensor, width: int, value: float = 0) -> Tensor:
    """[rows, n], cut or padded to [rows, width]."""
    return F.pad(x, (0, width - x.shape[1]), value=value).contiguous()


def positions(cache: Tensor, table: Tensor) -> Tensor:
    """int32 [1, context]: all that the table holds, and on to a whole number of index chunks."""
    context = capacity(cache, table)
    context += -context % INDEX_CHUNK
    return torch.arange(context, dtype=torch.int32, device=table.device)[None]


def cache_rows(cache: Tensor, table: Tensor, at: Tensor) -> Tensor:
    """at: [rows, n] or [1, n] -> int32 [rows, n]. What the table does not hold is in row 0."""
    at = at.expand(len(table), -1)
    return slots_of(cache, table, at).where(at < capacity(cache, table), 0).int()


def bias_at(at: Tensor, lengths: Tensor, mask: Tensor | None) -> Tensor:
    """at: [tokens, n] -> fp32 [tokens, n]: the mask there, or -inf where the token cannot see."""
    seen = (at >= 0) & (at < lengths[:, None])
    added = 0.0 if mask is None else mask.gather(1, at.long().clamp(0, mask.shape[1] - 1))
    return torch.where(seen, added, -torch.inf).float()


def selection(rows: Tensor, bias: Tensor, spare: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels' `Selection`, of rows and biases that are known beforehand.

    spare: [tokens, 1], a row that has been written
    """
    width = selection_width(rows.shape[1])
    rows, bias = widened(rows, width), widened(bias, width, -torch.inf)
    return rows.where(bias > -torch.inf, spare), bias
