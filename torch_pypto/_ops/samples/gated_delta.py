"""Samples for the ops of Gated DeltaNet."""

from dataclasses import dataclass

import torch

from ..contract import Contract
from ..operands import PROJECTION_OF, Operands
from ..weights import FLOAT, INT8
from .making import Coding, Maker


@dataclass(frozen=True)
class DeltaWidths:
    hidden: int = 192
    key_heads: int = 2
    value_heads: int = 6
    key_dim: int = 64
    value_dim: int = 32
    taps: int = 4
    inner: int = 320

    def sizes(self, packed: bool) -> dict[str, int]:
        """Of the ops' axes."""
        values = self.value_heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + values
        return vars(self) | {
            "channels": channels,
            "q_width": values,
            "in_qkv_width": channels + values * packed,
            "in_z_width": values,
            "in_b_width": self.value_heads * (1 + packed),
            "in_a_width": self.value_heads,
            "projected_width": channels + values + 2 * self.value_heads,
        }


@dataclass(frozen=True)
class DeltaSample:
    """A call to make up. `contexts` counts each sequence's tokens, the new ones included."""

    widths: DeltaWidths = DeltaWidths()
    dtype: torch.dtype = torch.bfloat16
    contexts: tuple[int, ...] = (300, 1, 129)
    new_tokens: tuple[int, ...] | None = None
    packed: bool = False
    in_place: bool = True
    kept: int = 1
    masked: bool = False
    zero_centered: bool = True
    wide: bool = False  # what may be fp32 is
    int8: bool = False
    coding: Coding | None = None  # in place of int8 or float
    seed: int = 0

    def operands(self, contract: Contract) -> Operands:
        maker = Maker(contract, self.contexts, self.new_tokens, self.dtype, self.seed)
        w, sizes = self.widths, self.widths.sizes(self.packed)
        given = self._states(maker, sizes["channels"]) | Operands(
            query_starts=maker.query_starts,
            packed=self.packed,
            zero_centered=self.zero_centered,
            token_mask=(maker.uniform(1)[:, 0] > 0.2).float() if self.masked else None,
            conv_kernel=(maker.normal(sizes["channels"], w.taps) * w.taps**-0.5).to(self.dtype),
            # From heads that forget little, where a stale state shows, to some that forget at once.
            a_log=torch.linspace(-5, 2, w.value_heads).to(torch.float if self.wide else self.dtype),
        )
        formats = dict.fromkeys(
            PROJECTION_OF.values(), self.coding or (INT8 if self.int8 else FLOAT)
        )
        absent = ["in_z_weight", "in_a_weight"] * self.packed
        return maker.complete(given, absent, sizes, formats, self.wide)

    def _states(self, maker: Maker, channels: int) -> Operands:
        """Slots are shuffled, and those that no sequence starts from hold NaN."""
        w, count = self.widths, len(self.contexts)
        slots = count * (self.kept + 1) + 1
        order = torch.randperm(slots, generator=maker.generator).int()[1:].view(count, -1)
        has_past = torch.tensor(self.contexts) > torch.tensor([*map(len, maker.by_sequence)])
        used = order[has_past, 0].long()
        conv = torch.full((slots, channels, w.taps), torch.nan, dtype=self.dtype)
        conv[used] = maker.normal(*conv[used].shape).to(self.dtype)
        recurrent = torch.full((slots, w.value_heads, w.key_dim, w.value_dim), torch.nan)
        recurrent[used] = 0.3 * maker.normal(*recurrent[used].shape)
        return Operands(
            conv_cache=conv,
            recurrent_cache=recurrent,
            states_from=order[:, 0].where(has_past, -1),
            states_to=(order[:, :-1] if self.in_place else order[:, 1:]).contiguous(),
        )
