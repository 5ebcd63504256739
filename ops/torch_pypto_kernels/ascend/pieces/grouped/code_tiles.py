"""Tile sizes for weights with groups. A load's latency is about a tile's arithmetic."""

import math
from typing import NamedTuple

import pypto

from ..tiles import VECTOR_ELEMENTS, ceil_div, cube_cores
from .codes import Codes

_TURN_CODES = 4 << 20
_MOST_TILES = 23  # of a task, whose variables fill half of a core's stack
_TILES_BETWEEN_TASKS = 5  # a task's first loads and its scheduling take as long
CUBE_COLUMNS = 128
DEALT_COLUMNS = 128


class Tile(NamedTuple):
    """In bytes, of a weight whose groups have so many."""

    rows: int
    width: int
    group: int

    @classmethod
    def within(cls, most: int, width: int, group: int, tries: int = 1) -> "Tile":
        """With whole groups, if those fit: the fullest of the `tries` widest."""
        step = math.lcm(group, 32) if math.lcm(group, 32) <= most else 32
        fewest = ceil_div(width, most // step * step)
        widths = (ceil_div(width, parts * step) * step for parts in range(fewest, fewest + tries))
        best = min(widths, key=lambda each: ceil_div(width, each) / (most // each))
        return cls(most // best, best, group)

    def set(self) -> None:
        pypto.set_vec_tile_shapes(1, self.rows, self.width)

    def set_by_group(self) -> None:
        groups = max(self.width // self.group, 1)
        pypto.set_vec_tile_shapes(1, self.rows, groups, min(self.group, self.width))


def _for_codes(codes: Codes, most: int, tries: int) -> Tile:
    """A group's scale or sum takes the room of eight elements."""
    group = (width := codes.values.shape[2]) // codes.groups
    return Tile.within(most if group > 8 else most // 2, width, group, tries)


def for_summing(codes: Codes) -> Tile:
    """Floats take more steps."""
    return _for_codes(codes, VECTOR_ELEMENTS * (1 if codes.book.levels else 2), tries=8)


def for_expanding(codes: Codes) -> Tile:
    """Work by group takes an instruction for each row."""
    return _for_codes(codes, VECTOR_ELEMENTS, tries=2)


def for_scaling(codes: Codes) -> Tile:
    """Of the groups' sums, in elements."""
    width = codes.scale.shape[2] + -codes.scale.shape[2] % 16
    most = VECTOR_ELEMENTS * (3 if codes.book.has_zero else 6) // 4
    return Tile(max(most // width, 1), width, 1)


class Tasks(NamedTuple):
    """The outputs of each task of one token's product. A task's code is written out."""

    summing: int
    scaling: int

    @classmethod
    def of(cls, codes: Codes, outputs: list[int]) -> "Tasks":
        """Those of weights that run side by side fill the vector cores in whole waves."""
        tile, cores = for_summing(codes), 2 * cube_cores.get()
        parts = ceil_div(codes.values.shape[2], max(tile.width, tile.group))

        def cost(count: int) -> int:
            tasks = sum(ceil_div(n, count * tile.rows) for n in outputs) * parts
            return ceil_div(tasks, cores) * (count + _TILES_BETWEEN_TASKS)

        most = 8 if codes.book.levels else _MOST_TILES - 2 * codes.book.has_zero
        most //= ceil_div(tile.group, tile.width)
        summed = min(range(1, max(most, 1) + 1), key=cost)
        # These are short, and the schedulers would take longer over a full wave of them.
        rows = for_scaling(codes).rows
        scaled = min(ceil_div(sum(outputs), rows * cores * 3 // 4), _MOST_TILES // 2)
        return cls(summed * tile.rows, scaled * rows)


def turn_outputs(codes: Codes, step: int) -> int:
    """Of one turn of the loop over a weight, in whole `step`s."""
    return min(max(_TURN_CODES // codes.inputs // step, 1) * step, codes.outputs)


def rows_kept_in_memory(sums: int) -> int:
    """PyPTO keeps a smaller tensor within a core, where each sum takes the room of eight."""
    return ceil_div(18 << 10, sums)


def join_tasks(count: int) -> None:
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: count}, cube_nbuffer_setting={-1: 1})


def for_dealing(rows: int, depth: int) -> None:
    rows = min(rows + -rows % 16, 128)
    pypto.set_vec_tile_shapes(rows, depth)
    pypto.set_cube_tile_shapes([rows, rows], [depth, depth], [max(depth // 2, 16)] * 2)


def for_gathering(rows: int) -> None:
    """The scalar unit works out each address, so one token's are spread over many cores."""
    pypto.set_vec_tile_shapes(1, 512 if rows == 1 else VECTOR_ELEMENTS // 4)
