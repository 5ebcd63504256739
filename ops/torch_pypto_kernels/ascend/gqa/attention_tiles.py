"""Tile sizes for grouped-query attention."""

import pypto

from ..pieces.tiles import VECTOR_ELEMENTS, ceil_div, even, join_vector_tasks, l0_depth
from ..spec import CONTEXT_TILE
from .spec import GqaSpec

_RUNNING_SUMS = 10 << 10  # in fp32; a softmax's update holds four such tiles, and more would spill


def for_tile_keys(rows: int, size: int, piece: int, width: int) -> None:
    """A tile of queries takes a chunk's keys as one task."""
    pypto.set_pass_options(cube_l1_reuse_setting={-1: size // piece})
    pypto.set_cube_tile_shapes([rows, rows], [min(width, 128), width], [piece, piece])
    pypto.set_vec_tile_shapes(even(rows, VECTOR_ELEMENTS // size), size)
    join_vector_tasks(4)


def for_tile_values(rows: int, size: int, piece: int, width: int) -> None:
    near = min(l0_depth(rows, width), piece)
    pypto.set_cube_tile_shapes([rows, rows], [near, size, piece], [width, width])
    pypto.set_vec_tile_shapes(even(rows, VECTOR_ELEMENTS // width), width)


def kv_chunk_for(spec: GqaSpec) -> int:
    """The positions that attention takes in one turn of its loop.

    Turns join the running softmax one by one, so long ones keep that chain short.
    """
    if not (spec.whole_tiles or (spec.head_major and not spec.prefill)):
        return CONTEXT_TILE
    return (4 if spec.prefill else 8) * CONTEXT_TILE


def for_softmax(spec: GqaSpec, rows: int, positions: int, width: int) -> None:
    """A tile keeps the heads of a KV head together where it can, as they are stored together."""
    group = spec.heads // spec.kv_heads
    most = min(2 * VECTOR_ELEMENTS // positions, _RUNNING_SUMS // width)
    tile = even(rows, most, group if group <= 2 * VECTOR_ELEMENTS // positions else 1)
    pypto.set_vec_tile_shapes(tile, positions)


def for_keys(spec: GqaSpec, rows: int, piece: int, width: int) -> None:
    """One token is spread over many cores. A batch has work enough, and shares its loads."""
    rows = ceil_div(rows, 16) * 16
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1 if spec.rows == 1 else 4})
    near = 64 if width % 128 or piece > 128 else 128
    columns = min(piece, 256)
    pypto.set_cube_tile_shapes([rows, rows], [near, width], [columns, columns])


def for_values(spec: GqaSpec, rows: int, size: int, piece: int, width: int) -> None:
    rows = ceil_div(rows, 16) * 16
    columns = spec.head_dim if spec.rows == 1 else width
    near = min(l0_depth(rows, columns), CONTEXT_TILE)
    pypto.set_cube_tile_shapes([rows, rows], [near, size, piece], [columns, columns])
