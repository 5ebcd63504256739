"""Tile sizes for latent attention and the indexer."""

import math

import pypto

from ..pieces.tiles import cube_cores, cube_rows, for_scores, join_vector_tasks, most_joined
from ..spec import CONTEXT_TILE


def for_one_wave(rows: int, depth: int, widths: list[int], int8: bool) -> int:
    """Each core gets its share of these projections as one task, if that is not too long.

    Returns a tile's columns.
    """

    def per_core(columns: int) -> int:
        return math.ceil(sum(math.ceil(width / columns) for width in widths) / cube_cores.get())

    # A load from a wider tile would be half as deep.
    choices = range(384 if rows <= 32 else 256, 0, -32 if int8 else -16)
    fitting = [n for n in choices if per_core(n) <= most_joined(rows, depth, n, int8)] or choices
    best = min(fitting, key=lambda columns: per_core(columns) * (columns + max(rows, 16)))
    joined = min(per_core(best), most_joined(rows, depth, best, int8))
    pypto.set_pass_options(cube_nbuffer_setting={-1: joined})
    return best


def for_each_head(rows: int, heads: int, depth: int, columns: int) -> None:
    """A small product for each head. A core takes several heads as one task."""
    rows, most = cube_rows(rows), 512 if rows <= 32 and depth <= 128 else 256
    columns, tasks = min(columns, most), heads * math.ceil(columns / most)
    near = min(depth, 32 if columns > 256 else 64 if columns > 128 else 128)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_pass_options(cube_nbuffer_setting={-1: math.ceil(tasks / cube_cores.get())})
    pypto.set_cube_tile_shapes([rows, rows], [near, depth + -depth % near], [columns, columns])


def _for_keys(heads: int, width: int, positions: int, per_task: int) -> None:
    """All heads against rows of a cache, with so many tiles of so many positions to a task.

    No tile spans the end of the first `width` columns.
    """
    heads, depth = cube_rows(heads), math.gcd(width, 65536 // positions)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: per_task})
    pypto.set_cube_tile_shapes(
        [heads] * 2, [min(depth, 16384 // positions), depth], [positions] * 2
    )


def for_index_keys(tokens: int, heads: int, width: int) -> None:
    _for_keys(heads, width, CONTEXT_TILE, 2 if tokens == 1 else 8)


def for_row_keys(tokens: int, heads: int, width: int) -> None:
    """One token is spread over many cores. A batch has work enough, and shares its loads."""
    _for_keys(heads, width, *((CONTEXT_TILE, 1) if tokens == 1 else (2 * CONTEXT_TILE, 3)))


def for_softmax(tokens: int, heads: int, positions: int) -> None:
    join_vector_tasks(2 if tokens == 1 else 3)
    for_scores(heads, positions)


def for_rounding(heads: int, width: int) -> None:
    pypto.set_vec_tile_shapes(1, min(heads, 16384 // width), width)


def for_row_values(tokens: int, heads: int, width: int) -> None:
    heads, columns = cube_rows(heads), min(width, 128 if tokens == 1 else 256)
    pypto.set_cube_tile_shapes([heads, heads], [64, 2 * CONTEXT_TILE], [columns, columns])


def for_sum_of_heads(heads: int) -> None:
    pypto.set_pass_options(vec_nbuffer_setting={-1: 4})
    pypto.set_vec_tile_shapes(min(heads, 64), CONTEXT_TILE)
