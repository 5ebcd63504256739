"""How the work is cut up on each kind of device. No size here has been tuned on hardware."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Tile(NamedTuple):
    """Of a projection: tokens, outputs, and the bytes of a weight's row that one step reads."""

    rows: int
    columns: int
    depth_bytes: int


@dataclass(frozen=True)
class Tiles:
    one_token: Tile | None  # on the vector unit, with the norm folded in
    few_tokens: Tile
    many_tokens: Tile
    vendor_tokens: int  # above this, 16-bit projections are bound by arithmetic and go to `linear`
    row_elements: int  # of one step along a row
    keys: int  # in one chunk of the context, for heads of up to 128
    queries: int  # of one prefill program, likewise
    state_elements: int  # of a recurrent state that one program holds
    programs: int  # that keep the device busy; attention is split until it has as many
    most_programs: int  # of a launch

    def key_rows(self, head_dim: int) -> int:
        return self.keys if head_dim <= 128 else self.keys // 2

    def query_rows(self, head_dim: int) -> int:
        return self.queries if head_dim <= 128 else self.queries // 2

    def state_columns(self, key_dim: int, value_dim: int) -> int:
        rows, columns = (1 << int(size - 1).bit_length() for size in (key_dim, value_dim))
        return min(self.state_elements // rows, columns)


# Each kernel fits the 99 KB of shared memory that the smallest cards since Ampere give a block.
CUDA = Tiles(
    one_token=Tile(1, 4, 2048),
    few_tokens=Tile(16, 32, 512),
    many_tokens=Tile(64, 64, 128),
    vendor_tokens=64,
    row_elements=4096,
    keys=64,
    queries=64,
    state_elements=4096,
    programs=256,
    most_programs=2**31 - 1,
)
# An A2 or A3 has 20 to 24 cube cores, and 192 KB for each vector core.
ASCEND = Tiles(
    one_token=None,
    few_tokens=Tile(16, 128, 512),
    many_tokens=Tile(64, 128, 512),
    vendor_tokens=64,
    row_elements=2048,
    keys=128,
    queries=32,
    state_elements=8192,
    programs=48,
    most_programs=65535,
)
# The interpreter's time goes by the count of programs.
INTERPRETER = replace(
    CUDA,
    one_token=Tile(1, 128, 256),
    few_tokens=Tile(16, 128, 256),
    many_tokens=Tile(64, 128, 256),
    programs=16,
)

BY_DEVICE = {"cuda": CUDA, "npu": ASCEND, "cpu": INTERPRETER}
