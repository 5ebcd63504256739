"""What all families' samples are made of: a batch, its pages, and seeded values."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..contract import Contract, Sizes
from ..operands import SPECS, Kind, Operands
from ..weights import Format, Grouped, Weight


class Coding(NamedTuple):
    """A format with groups, and which of its options a sample has. A `group` of 0 is a row."""

    format: Grouped
    group: int = 32
    scale_dtype: torch.dtype = torch.float32
    ordered: bool = False

    def encode(self, matrix: Tensor) -> Weight:
        generator, width = torch.Generator().manual_seed(matrix.numel()), matrix.shape[-1]
        weight = self.format.encode(matrix, self.group or width)
        assert weight.scale is not None
        weight = weight._replace(scale=weight.scale.to(self.scale_dtype))
        if self.ordered:
            order = torch.rand(*matrix.shape[:-2], width, generator=generator).argsort()
            weight = weight._replace(order=order.int())
        return weight


Formats = Mapping[str, Format | Coding]  # by projection; any other is float


def rope_tables(positions: Tensor, width: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    angle = positions[:, None] * 1e4 ** (-torch.arange(width // 2) / (width // 2))
    angle = angle.repeat_interleave(2, 1) if interleaved else angle.repeat(1, 2)
    return angle.cos(), angle.sin()


class Maker:
    """Of one call. `contexts` counts each sequence's tokens, the new ones included."""

    def __init__(
        self,
        contract: Contract,
        contexts: Sequence[int],
        new_tokens: Sequence[int] | None,
        dtype: torch.dtype,
        seed: int,
    ) -> None:
        self.contract, self.contexts, self.dtype = contract, contexts, dtype
        self.generator = torch.Generator().manual_seed(seed)
        packed = new_tokens if "query_starts" in contract.names else None
        new = packed or (1,) * len(contexts)
        self.by_sequence = [torch.arange(c - n, c) for c, n in zip(contexts, new, strict=True)]
        self.positions = torch.cat(self.by_sequence)
        self.lengths = (self.positions + 1).int()
        self.query_starts = torch.tensor([0, *accumulate(new)]).int() if packed else None

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, columns: int) -> Tensor:
        return torch.rand(len(self.positions), columns, generator=self.generator)

    def mask(self) -> Tensor:
        mask = self.normal(len(self.positions), max(self.contexts))
        return mask.masked_fill(mask < -0.5, -torch.inf)

    def step(self, pages: "Pages", rope_dim: int, interleaved: bool) -> Operands:
        cos, sin = rope_tables(self.positions, rope_dim, interleaved)
        return Operands(
            cos=cos,
            sin=sin,
            interleaved=interleaved,
            slots=pages.slots(self.by_sequence),
            block_table=pages.table,
            lengths=self.lengths,
            query_starts=self.query_starts,
        )

    def complete(
        self, given: Operands, absent: Collection[str], sizes: Sizes, formats: Formats, wide: bool
    ) -> Operands:
        """Draws the activations and parameters. With `wide`, what may be fp32 is."""
        call, sizes = self.contract.take(given), {**sizes, "1": 1, "tokens": len(self.positions)}
        for name in filter(SPECS.__contains__, self.contract.names):
            spec = SPECS[name]
            if name in absent:
                setattr(call, name, None)
            elif spec.kind in (Kind.MODEL, Kind.EITHER) and getattr(call, name) is None:
                values = self._values(name, [sizes[axis] for axis in spec.axes.split()])
                values -= int(call.zero_centered and name.endswith("norm") and name != "gated_norm")
                is_wide = wide and spec.kind is Kind.EITHER
                setattr(call, name, values if is_wide else values.to(self.dtype))
        for name, weight in call.weights().items():
            if name in formats and f"{name}_weight_scale" in self.contract.names:
                call |= Operands.of(formats[name].encode(weight.values).arguments(name).items())
        return self.contract.take(call)

    def _values(self, name: str, shape: list[int]) -> Tensor:
        values = self.normal(*shape)
        if name.endswith(("norm", "mix_scale", "choice_bias")):
            return 0.2 * values + (name != "choice_bias")
        return values * shape[-1] ** -0.5 if name.endswith("weight") else values


class Pages:
    """Pages are shuffled, unused table entries are -1, and unused slots hold NaN.

    With a `ring`, a sequence's table repeats the pages that so many positions need.
    """

    def __init__(self, maker: Maker, contexts: Sequence[int], size: int, ring: int = 0) -> None:
        self.maker, self.size = maker, size
        needed = [max(-(-context // size), 1) for context in contexts]
        own = [min(n, -(-ring // size)) for n in needed] if ring else needed
        self.count = sum(own) + 1
        order = torch.randperm(self.count, generator=maker.generator).int()[1:].split(own)
        rows = [pages.repeat(n)[:n] for pages, n in zip(order, needed, strict=True)]
        self.table = torch.nn.utils.rnn.pad_sequence(rows, True, -1)
        self.used = self.slots([torch.arange(context) for context in contexts]).unique().long()

    def slots(self, positions: list[Tensor]) -> Tensor:
        """Of each sequence's positions, with -1 for a negative one."""
        found = [
            (pages[at.clamp(min=0) // self.size] * self.size + at % self.size).where(at >= 0, -1)
            for pages, at in zip(self.table, positions, strict=True)
        ]
        return torch.cat(found).int()

    def cache(self, *row: int) -> Tensor:
        flat = torch.full((self.count * self.size, *row), torch.nan, dtype=self.maker.dtype)
        flat[self.used] = self.maker.normal(len(self.used), *row).to(flat.dtype)
        return flat.unflatten(0, (-1, self.size))
