"""Tile sizes for latent attention, the indexer and experts."""

import math

import pypto

from ..spec import CONTEXT_TILE
from .tiles import CUBE_CORES


def _blocks(rows: int) -> int:
    """The height of a cube tile."""
    return min(rows + -rows % 16, 128)


def for_narrow_projection(rows: int) -> None:
    """Few outputs and perhaps fp32: the smallest tasks spread them best."""
    rows = _blocks(rows)
    near = min(256, 8192 // rows)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([rows, rows], [near, 2 * near], [16, 16])


def for_each_head(rows: int, heads: int, depth: int, columns: int) -> None:
    """A small product for each head. A core takes several heads as one task."""
    rows, columns = _blocks(rows), min(columns, 256)
    near = min(depth, 64 if columns > 128 else 128)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_pass_options(cube_nbuffer_setting={-1: math.ceil(heads / CUBE_CORES)})
    pypto.set_cube_tile_shapes([rows, rows], [near, depth + -depth % near], [columns, columns])


def for_row_keys(tokens: int, heads: int, width: int) -> None:
    """All heads against rows of a cache. No tile spans the end of the first `width` columns."""
    heads, depth = _blocks(heads), math.gcd(width, 512)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1 if tokens == 1 else 4})
    pypto.set_cube_tile_shapes([heads] * 2, [min(depth, 128), depth], [CONTEXT_TILE] * 2)


def for_row_values(tokens: int, heads: int, width: int) -> None:
    heads, columns = _blocks(heads), min(width, 128 if tokens == 1 else 256)
    pypto.set_cube_tile_shapes([heads, heads], [64, CONTEXT_TILE], [columns, columns])


def for_sum_of_heads(heads: int) -> None:
    pypto.set_pass_options(vec_nbuffer_setting={-1: 4})
    pypto.set_vec_tile_shapes(min(heads, 64), CONTEXT_TILE)


def for_choice(width: int) -> None:
    """A sort or a gather needs its whole row."""
    pypto.set_vec_tile_shapes(1, width + -width % 8)


def for_routing(rows: int, experts: int) -> None:
    """A sort takes eight times its input's room."""
    pypto.set_vec_tile_shapes(min(rows, max(2048 // experts, 1)), experts + -experts % 8)
