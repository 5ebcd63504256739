"""Tile sizes for weights with groups. A load's latency is about a tile's arithmetic."""

import math
import os
from typing import NamedTuple

import pypto

from .codes import Codes
from .tiles import VECTOR_ELEMENTS, ceil_div, cube_cores

_E = lambda n, d: int(os.environ.get(n, d))
_TURN_CODES = 4 << 20
CUBE_COLUMNS = 128
DEALT_COLUMNS = 128


class Tile(NamedTuple):
    """In bytes, of a weight whose groups have so many."""

    rows: int
    width: int
    group: int

    @classmethod
    def within(cls, most: int, width: int, group: int) -> "Tile":
        """The fullest that has whole groups, if those fit."""
        step = math.lcm(group, 32) if math.lcm(group, 32) <= most else 32
        fewest = ceil_div(width, most // step * step)
        widths = (ceil_div(width, parts * step) * step for parts in range(fewest, fewest + 4))
        best = min(widths, key=lambda each: ceil_div(width, each) / (most // each))
        return cls(most // best, best, group)

    def set(self, tiles: int = 1) -> None:
        pypto.set_vec_tile_shapes(1, self.rows * tiles, self.width)

    def set_by_group(self) -> None:
        groups = max(self.width // self.group, 1)
        pypto.set_vec_tile_shapes(1, self.rows, groups, min(self.group, self.width))


def for_codes(codes: Codes) -> Tile:
    """Floats take more steps, and a group's scale or sum takes the room of eight."""
    group = (width := codes.values.shape[2]) // codes.groups
    most = VECTOR_ELEMENTS if codes.book.levels else _E("SB", 10 << 10)
    return Tile.within(most if group > 8 else most // 2, width, group)


def tiles_loaded(codes: Codes) -> int:
    """At once."""
    return 1 if codes.book.levels else _E("L", 2)


def task_rows(codes: Codes, outputs: list[int]) -> int:
    """So that the tasks of weights that run side by side fill the vector cores in whole waves.

    A task's code is written out, which bounds its tiles.
    """
    tile, most = for_codes(codes), 8 if codes.book.levels else _E("J", 24)
    parts = ceil_div(codes.values.shape[2], max(tile.width, tile.group))

    def cost(count: int) -> int:
        tasks = sum(ceil_div(n, count * tile.rows) for n in outputs) * parts
        return ceil_div(tasks, 2 * cube_cores.get()) * (count + 4)

    most = max(most // ceil_div(tile.group, tile.width), 1)
    return (_E("FJ", 0) or min(range(1, most + 1), key=cost)) * tile.rows


def turn_outputs(codes: Codes, step: int) -> int:
    """Of one turn of the loop over a weight, in whole `step`s."""
    return min(max(_TURN_CODES // codes.inputs // step, 1) * step, codes.outputs)


def rows_kept_in_memory(sums: int) -> int:
    """PyPTO keeps a smaller tensor within a core, where each sum takes the room of eight."""
    return ceil_div(18 << 10, sums)


def join_tasks(count: int) -> None:
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: count}, cube_nbuffer_setting={-1: 1})


def for_scaling(width: int) -> None:
    width += -width % 16
    pypto.set_vec_tile_shapes(1, max(_E("SC", VECTOR_ELEMENTS) // width, 1), width)


def for_dealing(rows: int, depth: int) -> None:
    rows = min(rows + -rows % 16, 128)
    pypto.set_vec_tile_shapes(rows, depth)
    pypto.set_cube_tile_shapes([rows, rows], [depth, depth], [max(depth // 2, 16)] * 2)


def for_gathering(rows: int) -> None:
    """The scalar unit works out each address, so one token's are spread over many cores."""
    pypto.set_vec_tile_shapes(1, 512 if rows == 1 else VECTOR_ELEMENTS // 4)
