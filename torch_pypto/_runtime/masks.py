"""Runs an op on a block of tokens at a time, so that a long prefill's mask is never whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._ops.contract import Contract
from .._ops.operands import SPECS, Operands
from . import unpaged

MOST_ELEMENTS = 1 << 21  # of a mask, unless that leaves a block fewer than the least tokens
_LEAST_TOKENS = 256  # each block reads all the weights


@dataclass(frozen=True)
class Rows:
    """A mask of [batch * tokens, context], for sequences of equally many tokens.

    `make(sequences, tokens)` gives those rows in fp32, without columns that none of them sees.
    """

    batch: int
    tokens: int
    context: int
    make: Callable[[slice, slice], Tensor]

    @property
    def is_large(self) -> bool:
        return self.tokens > 1 and self.batch * self.tokens * self.context > MOST_ELEMENTS

    def whole(self) -> Tensor:
        return self.make(slice(None), slice(None))


def of_tensor(mask: Tensor, if_true: float = 0.0, if_false: float = -torch.inf) -> Rows:
    """mask: [batch, tokens, context], boolean or additive"""

    def make(sequences: slice, tokens: slice) -> Tensor:
        return unpaged.additive_mask(mask[sequences, tokens], if_true, if_false)

    return Rows(mask.shape[0], mask.shape[1], mask.shape[2], make)


def _block(
    contract: Contract, args: list[Any], mask: Rows, sequence: int, tokens: slice
) -> Operands:
    """The call for those tokens of one sequence."""
    first, one = sequence * mask.tokens, slice(sequence, sequence + 1)
    parts = {"tokens": slice(first + tokens.start, first + tokens.stop), "sequences": one}

    def part(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and (axis := SPECS[name].axes.split()[0]) in parts:
            return value[parts[axis]]
        return value.make(one, tokens) if isinstance(value, Rows) else value

    block = contract.bind(tuple(map(part, contract.names, args)))
    block.query_starts = unpaged.query_starts(1, tokens.stop - tokens.start, args[0].device)
    return block


def in_blocks(contract: Contract, args: list[Any], launch: Callable[[list[Any]], Tensor]) -> Tensor:
    """Where a mask comes without its lengths, they follow from it, and the cache is unpaged.

    Such a mask may show tokens of a later block. Then the block first only writes its keys, and
    runs again once all have.
    """
    call = contract.bind(tuple(args))
    masks = {name: value for name, value in vars(call).items() if isinstance(value, Rows)}
    prefixes = [name.removesuffix("mask") for name in masks]
    unmeasured = [x for x in prefixes if getattr(call, f"{x}lengths") is None]
    mask = next(iter(masks.values()))
    count, context = mask.tokens, mask.context
    size, out = max(MOST_ELEMENTS // context, _LEAST_TOKENS), None
    for sequence in range(mask.batch):
        first, starts = sequence * count, list(range(0, count, size))
        first_pass = len(starts)
        for turn, start in enumerate(starts):
            stop = min(start + size, count)
            block = _block(contract, args, mask, sequence, slice(start, stop))
            for prefix in unmeasured:
                lengths = unpaged.masked_lengths(getattr(block, f"{prefix}mask"))
                slots = getattr(call, f"{prefix}slots", None)
                if turn < first_pass - 1 and slots is not None:
                    later = slots[first + stop : first + count]
                    written = int((later % context).where(later >= 0, context).min())
                    if int(lengths.max()) > written:
                        lengths = lengths.clamp(max=written)
                        starts += [start] * (start not in starts[first_pass:])
                setattr(block, f"{prefix}lengths", lengths)
            result = launch(list(contract.positional(block)))
            if out is None:
                out = result.new_empty(mask.batch * count, *result.shape[1:])
            out[first + start : first + stop] = result
    assert out is not None
    return out
