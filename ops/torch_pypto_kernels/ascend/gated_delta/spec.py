"""What these kernels are compiled for. Importable without PyPTO."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..spec import KernelSpec
from ..temporaries import Temporary

SPAN = 64  # the most tokens of a sequence that a prefill takes at once
LEVELS = SPAN.bit_length() - 1  # of halving a span
# In place of a slot, where a span's states come from.
ZEROS, CARRIED = -1, -2
_GATHERED = 4096  # elements of a window that one task reorders


def window_block(channels: int, taps: int) -> int:
    """The channels whose windows one task reorders."""
    return max(n for n in range(16, _GATHERED // taps + 1, 16) if channels % n == 0)


class Run(NamedTuple):
    """`size` columns of `projected` from `column`, which belong at `place`."""

    column: int
    place: int
    size: int


@dataclass(frozen=True, kw_only=True)
class DeltaSpec(KernelSpec):
    """`delta_inputs` leaves these as they are."""

    key_heads: int = 0
    value_heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    taps: int = 0
    packed: bool = False
    prefill: bool = False  # a sequence may have several tokens
    head_eps: float = 0.0

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def packed_width(self) -> int:
        """Of a key head's query, key, values and z."""
        return 2 * (self.key_dim + self.group * self.value_dim)

    def convolved(self) -> Iterator[Run]:
        """To be put in the order of the channels: queries, keys, values."""
        if not self.packed:
            yield Run(0, 0, self.channels)
            return
        size, values = self.key_dim, self.group * self.value_dim
        for head in range(self.key_heads):
            first = head * self.packed_width
            yield Run(first, head * size, size)
            yield Run(first + size, self.key_width + head * size, size)
            yield Run(first + 2 * size, 2 * self.key_width + head * values, values)

    def logits(self) -> Iterator[Run]:
        """To be put in the order of every head's b, and then every head's a."""
        first, count = self.channels + self.value_width, self.group
        if not self.packed:
            yield Run(first, 0, 2 * self.value_heads)
            return
        for head in range(self.key_heads):
            for part in range(2):
                place = part * self.value_heads + head * count
                yield Run(first + (2 * head + part) * count, place, count)

    @property
    def keeps_projections(self) -> bool:
        return self.op == "delta_layer" and self.quantizes_for("down")

    def _temporaries(self) -> Iterator[Temporary]:
        if self.op == "delta_inputs":
            return
        if self.op != "delta_output":
            width = self.channels + self.value_width + 2 * self.value_heads
            yield Temporary("projected", (1, width))
        if self.op != "delta_front":
            yield Temporary("attended", (1, self.value_width))
        yield Temporary("taps", (self.taps, self.channels), "float32", None)
        rows, axis = (SPAN, None) if self.prefill else (1, 0)
        widths = {
            "queries_keys": 2 * self.key_width,
            "values": self.value_width,
            "logits": 2 * self.value_heads,
            "gates": 2 * self.value_heads,
        }
        yield from (Temporary(name, (rows, n), "float32", axis) for name, n in widths.items())
        if not self.prefill:
            yield Temporary("history", (1, (self.taps + 1) * self.channels), "float32")
            return
        state = self.value_heads * self.key_dim, self.value_dim
        yield Temporary("history", (self.taps + SPAN, self.channels), "float32", None)
        yield Temporary("decays", (2 * SPAN, self.value_heads), "float32", None)
        yield Temporary("state", state, "float32", None)
        yield Temporary("carried_state", state, "float32", None)
        yield Temporary("carried_window", (1, self.channels * self.taps), axis=None)
