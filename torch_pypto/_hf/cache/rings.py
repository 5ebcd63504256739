"""The caches that keep only a sequence's latest tokens.

A ring is a few pages that its block table repeats. The ops know nothing of that.
"""

import torch
from torch import Tensor

from ..._runtime.shared import upload
from .sequences import RING_SLACK, Placement

PAGE = 64


def capacity(history: int, tokens: int = 0) -> int:
    """Of a ring that a step of so many tokens is written to."""
    return -(-(history + max(tokens, RING_SLACK)) // PAGE) * PAGE


def places(ring: Tensor, ends: list[int], count: int) -> tuple[Tensor, Tensor]:
    """The index of the `count` positions before each sequence's end, as [batch, count]."""
    positions = torch.tensor(ends, device="cpu")[:, None] + torch.arange(-count, 0, device="cpu")
    rows = torch.arange(len(ring), device=ring.device)[:, None]
    return rows, upload(positions % ring.shape[1], ring.device)


def latest(ring: Tensor, ends: list[int], count: int, size: int) -> Tensor:
    """A ring of `size` with the `count` positions before each sequence's end, and zeros."""
    with torch.inference_mode(False):  # it may outlive the mode
        other = ring.new_zeros(len(ring), size, ring.shape[2])
    other[places(other, ends, count)] = ring[places(ring, ends, count)]
    return other


def slots_and_table(placed: Placement, size: int, context: int) -> tuple[Tensor, Tensor]:
    """The ops' arguments for rings of `size`, on the placement's device."""
    device = placed.lengths.device
    rows = torch.arange(placed.batch, dtype=torch.int32, device=device)[:, None]
    columns = torch.arange(-(-context // PAGE), dtype=torch.int32, device=device)
    slots = rows * size + (placed.lengths.view(placed.batch, -1) - 1) % size
    pages = size // PAGE
    return slots.flatten().where(placed.slots >= 0, -1), rows * pages + columns % pages
