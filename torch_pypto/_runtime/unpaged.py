"""The ops' paging arguments for an unpaged cache, which is one page for each sequence.

Compiled graphs and patched models call these at every step. None of them syncs.
"""

import torch
from torch import Tensor

_HIDDEN_BELOW = -1e8  # of a row's greatest; scores that far apart have no digits left in fp32


def block_table(sequences: int, device: torch.device) -> Tensor:
    return torch.arange(sequences, dtype=torch.int32, device=device)[:, None]


def query_starts(sequences: int, count: int, device: torch.device) -> Tensor:
    return torch.arange(sequences + 1, dtype=torch.int32, device=device) * count


def slots_at(positions: Tensor, sequences: int, page_size: int) -> Tensor:
    """positions: [n], the same in every sequence -> [sequences * n]"""
    if sequences == 1:
        return positions
    pages = torch.arange(0, sequences * page_size, page_size, device=positions.device)
    return (pages[:, None] + positions).view(-1)


def slots_from(
    start: int, count: int, sequences: int, page_size: int, device: torch.device
) -> Tensor:
    return slots_at(torch.arange(start, start + count, device=device), sequences, page_size)


def unmasked_lengths(
    sequences: int, count: int, context: int, causal: bool, device: torch.device
) -> Tensor:
    if causal:
        first = context - count + 1
        return torch.arange(first, context + 1, dtype=torch.int32, device=device).repeat(sequences)
    return torch.full((sequences * count,), context, dtype=torch.int32, device=device)


def additive_mask(mask: Tensor, if_true: float = 0.0, if_false: float = -torch.inf) -> Tensor:
    """[sequences, n, context], boolean or additive -> fp32 [sequences * n, context]"""
    added = torch.where(mask, if_true, if_false) if mask.dtype == torch.bool else mask
    return added.float().flatten(0, 1)


def masked_lengths(mask: Tensor) -> Tensor:
    """One past the last position that each row of an additive mask lets through.

    A row that hides everything keeps its whole context: eager's softmax then weighs all of it.
    """
    through = mask > mask.amax(1, keepdim=True).clamp(max=0) + _HIDDEN_BELOW
    ends = torch.arange(1, mask.shape[1] + 1, dtype=torch.int32, device=mask.device)
    last = (through * ends).amax(1)
    return last.where(last > 0, mask.shape[1])
