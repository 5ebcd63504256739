"""Runs an op on a block of tokens at a time, so that a long prefill's mask is never whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._ops.families import CONTRACTS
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


def _block(named: dict[str, Any], sequence: int, tokens: slice, each: int) -> dict[str, Any]:
    one = slice(sequence, sequence + 1)
    rows = slice(sequence * each + tokens.start, sequence * each + tokens.stop)
    parts, block = {"tokens": rows, "sequences": one}, dict(named)
    for name, value in named.items():
        if isinstance(value, Rows):
            block[name] = value.make(one, tokens)
        elif isinstance(value, Tensor) and (axis := SPECS[name].axes.split()[0]) in parts:
            block[name] = value[parts[axis]]
    device = named["block_table"].device
    return block | {"query_starts": unpaged.query_starts(1, rows.stop - rows.start, device)}


def in_blocks(op: str, args: list[Any], launch: Callable[[str, list[Any]], Tensor]) -> Tensor:
    """Where a mask comes without its lengths, they follow from it, and the cache is dense.

    Such a mask may show tokens of a later block. Then the block first only writes its keys, and
    runs again once all have.
    """
    contract = CONTRACTS[op]
    named = dict(zip(contract.names, args, strict=False))
    masks = {name: value for name, value in named.items() if isinstance(value, Rows)}
    first = next(iter(masks.values()))
    batch, each, context = first.batch, first.tokens, first.context
    size, out = max(MOST_ELEMENTS // context, _LEAST_TOKENS), None
    for sequence in range(batch):
        starts = list(range(0, each, size))
        first_pass = len(starts)
        for turn, start in enumerate(starts):
            stop = min(start + size, each)
            block = _block(named, sequence, slice(start, stop), each)
            for prefix in (name.removesuffix("mask") for name in masks):
                if named.get(f"{prefix}lengths") is not None:
                    continue
                lengths = unpaged.masked_lengths(block[f"{prefix}mask"])
                if turn < first_pass - 1 and (slots := named.get(f"{prefix}slots")) is not None:
                    later = slots[sequence * each + stop : (sequence + 1) * each]
                    written = int((later % context).where(later >= 0, context).min())
                    if int(lengths.max()) > written:
                        lengths = lengths.clamp(max=written)
                        starts += [start] * (start not in starts[first_pass:])
                block[f"{prefix}lengths"] = lengths
            result = launch(op, list(contract.positional(Operands.of((block).items()))))
            if out is None:
                out = result.new_empty(batch * each, *result.shape[1:])
            out[sequence * each + start : sequence * each + stop] = result
    assert out is not None
    return out
