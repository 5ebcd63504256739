"""The op's arguments that follow from a running count of tokens. Compiled graphs call these.

`running` is [batch, tokens + 1]: the count before the step, and after each of its tokens.
"""

import torch
from torch import Tensor
from torch.fx.node import has_side_effect


def counts(running: Tensor) -> Tensor:
    return running[:, 1:].where(running.diff() > 0, 0).flatten()


def state_lengths(running: Tensor, rate: int, overlap: int) -> Tensor:
    """In a state that starts with the oldest group that is still needed."""
    return (running[:, 1:] - (running[:, :1] // rate - overlap) * rate).flatten()


def last_groups(running: Tensor, rate: int, groups: int) -> Tensor:
    """Among the step's `groups` of each sequence in turn, the last closed one at each token."""
    within = (running[:, 1:] // rate - running[:, :1] // rate - 1).clamp(min=0)
    return (
        within + groups * torch.arange(running.shape[0], device=running.device)[:, None]
    ).flatten()


def closed_entries(running: Tensor, rate: int, entries: int) -> Tensor:
    """bool [batch, entries]"""
    return torch.arange(entries, device=running.device) < running[:, -1:] // rate


@has_side_effect
def check_counts(running: Tensor, rate: int, entries: int, is_cached: bool) -> None:
    steps, start = running.diff(), running[:, 0]
    torch._assert_async(
        ((steps == 0) | (steps == 1)).all() & (start >= 0).all(),
        "the attention mask gives a token a count that is not 0 or 1",
    )
    torch._assert_async(
        (running[:, -1] // rate <= entries).all() & ((start < rate).all() | is_cached),
        "the attention mask counts more tokens than the cache of compressed entries holds",
    )


@has_side_effect
def check_state(state: Tensor, lengths: Tensor, counts: Tensor) -> None:
    """The graph adds a token to its row, whereas the op overwrites it."""
    places = (lengths.view(state.shape[0], -1, 1) - 1).clamp(min=0)
    torch._assert_async(
        ~(state.take_along_dim(places, 1).any(2).flatten() & (counts > 0)).any(),
        "the attention mask counts other tokens than the cache has seen",
    )


@has_side_effect
def check_twins(first: Tensor, second: Tensor) -> None:
    torch._assert_async(
        (first == second).all(),
        "the indexer's RoPE frequencies are no longer attention's: call torch.compiler.reset()",
    )
