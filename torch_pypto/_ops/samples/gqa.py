"""Seeded inputs for any op, laid out to expose indexing mistakes."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..contract import Contract
from ..operands import SPECS, Kind, Operands
from ..weights import quantize_rows

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down", "head")


@dataclass(frozen=True)
class Widths:
    """The shape of a dense model."""

    hidden: int = 192
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    inner: int = 320
    vocab: int = 400


@dataclass(frozen=True)
class Sample:
    """A call to make up. `contexts` counts each sequence's tokens, the new ones included."""

    widths: Widths = Widths()
    dtype: torch.dtype = torch.bfloat16
    contexts: tuple[int, ...] = (300, 1, 129)
    new_tokens: tuple[int, ...] | None = None
    page_size: int = 128
    head_major: bool = False  # the strides of transformers' own caches
    norms: bool = True
    biases: bool = False
    masked: bool = False
    window: int = 0
    interleaved: bool = False
    int8: tuple[str, ...] = ()  # which of PROJECTIONS
    norm_biases: bool = False
    seed: int = 0

    def operands(self, contract: Contract) -> Operands:
        generator = torch.Generator().manual_seed(self.seed)
        named: dict[str, Any] = {"window": self.window, "interleaved": self.interleaved}
        named |= self._paging(generator, packed="query_starts" in contract.names)
        sizes = vars(self.widths) | {
            "tokens": len(named["slots"]),
            "outputs": self.widths.inner,
            "q_width": self.widths.heads * self.widths.head_dim,
            "kv_width": self.widths.kv_heads * self.widths.head_dim,
        }
        for name in contract.names:
            if name in SPECS and name not in named and SPECS[name].kind is Kind.MODEL:
                shape = [sizes[axis] for axis in SPECS[name].axes.split()]
                named[name] = self._values(name, shape, generator)
        for name in (f"{projection}_weight" for projection in (*self.int8, "linear")):
            if name in named:
                codes, named[f"{name}_scale"] = quantize_rows(named[name])
                named[name] = codes.to(torch.int8)
        return contract.take(Operands.of(named.items()))

    def _values(self, name: str, shape: list[int], generator: torch.Generator) -> Tensor | None:
        if name in ("q_norm", "k_norm", "final_norm", "final_norm_bias") and not self.norms:
            return None
        if name.endswith("bias") and not (self.norm_biases if "norm" in name else self.biases):
            return None
        values = torch.randn(shape, generator=generator)
        if name.endswith("weight"):
            values *= shape[1] ** -0.5
        return (1 + 0.2 * values if name.endswith("norm") else values).to(self.dtype)

    def _paging(self, generator: torch.Generator, packed: bool) -> dict[str, Tensor | None]:
        """Pages are shuffled, unused table entries are -1, and unused slots hold NaN."""
        size, widths = self.page_size, self.widths
        packed = packed and self.new_tokens is not None
        new = self.new_tokens if packed and self.new_tokens else (1,) * len(self.contexts)
        needed = [-(-context // size) for context in self.contexts]
        order = torch.randperm(sum(needed) + 1, generator=generator).int()
        table = torch.nn.utils.rnn.pad_sequence(list(order[1:].split(needed)), True, -1)
        rows = [
            (pages[:, None] * size + torch.arange(size)).flatten()[:context]
            for pages, context in zip(table, self.contexts, strict=True)
        ]
        positions = [torch.arange(c - n, c) for c, n in zip(self.contexts, new, strict=True)]
        used, position = torch.cat(rows), torch.cat(positions)

        def cache() -> Tensor:
            shape = (widths.kv_heads, widths.head_dim)
            flat = torch.full((len(order) * size, *shape), torch.nan, dtype=self.dtype)
            flat[used] = torch.randn(len(used), *shape, generator=generator).to(self.dtype)
            pages = flat.unflatten(0, (-1, size))
            return pages.transpose(1, 2).contiguous().transpose(1, 2) if self.head_major else pages

        half = widths.head_dim // 2
        angle = position[:, None] * 1e4 ** (-torch.arange(half) / half)
        angle = angle.repeat_interleave(2, 1) if self.interleaved else angle.repeat(1, 2)
        mask = None
        if self.masked:
            mask = torch.randn(len(position), max(self.contexts), generator=generator)
            mask = mask.masked_fill(mask < -0.5, -torch.inf)
        return {
            "cos": angle.cos(),
            "sin": angle.sin(),
            "key_cache": cache(),
            "value_cache": cache(),
            "slots": torch.cat([row[at] for row, at in zip(rows, positions, strict=True)]).int(),
            "block_table": table,
            "lengths": (position + 1).int(),
            "query_starts": torch.tensor([0, *accumulate(new)]).int() if packed else None,
            "mask": mask,
        }
