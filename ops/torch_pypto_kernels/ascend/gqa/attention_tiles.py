"""Tile sizes for grouped-query attention."""

import pypto

from ..pieces.tiles import (
    VECTOR_ELEMENTS,
    cube_rows,
    even,
    for_each_row,
    join_vector_tasks,
    l0_depth,
)
from ..spec import CONTEXT_TILE
from .spec import GqaSpec

_RUNNING_SUMS = 10 << 10  # in fp32; a softmax's update holds four such tiles, and more would spill
_MOST_STORES = 64


def kv_chunk_for(spec: GqaSpec) -> int:
    """The positions that attention takes in one turn of its loop.

    Turns join the running softmax one by one, so long ones keep that chain short.
    """
    if not (spec.whole_tiles or (spec.head_major and not spec.prefill)):
        return CONTEXT_TILE
    return (4 if spec.prefill else 8) * CONTEXT_TILE


def for_queries(spec: GqaSpec, rows: int) -> None:
    """Spread queries take a store for each KV head, and a task's stack holds so many."""
    for_each_row(rows, _MOST_STORES // (spec.kv_heads if spec.spreads else 1))


def _for_softmax(spec: GqaSpec, rows: int, positions: int, width: int) -> None:
    """A tile keeps the heads of a KV head together where it can, as they are stored together."""
    group = spec.heads // spec.kv_heads
    most = min(2 * VECTOR_ELEMENTS // positions, _RUNNING_SUMS // width)
    tile = even(rows, most, group if group <= 2 * VECTOR_ELEMENTS // positions else 1)
    pypto.set_vec_tile_shapes(tile, positions)


def for_scores(spec: GqaSpec, rows: int, size: int, piece: int, width: int) -> None:
    """For the product with a chunk's keys, and the softmax after it.

    One token is spread over many cores. More have work enough, and take the chunk as one task.
    """
    columns = min(piece, 256)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1 if spec.rows == 1 else size // columns})
    if spec.prefill:
        pypto.set_cube_tile_shapes([rows, rows], [min(width, 128), width], [piece, piece])
        pypto.set_vec_tile_shapes(even(rows, VECTOR_ELEMENTS // size), size)
        join_vector_tasks(4)
    else:
        height, near = cube_rows(rows), 64 if width % 128 or piece > 128 else 128
        pypto.set_cube_tile_shapes([height, height], [near, width], [columns, columns])
        _for_softmax(spec, rows, size, width)


def for_values(spec: GqaSpec, rows: int, size: int, piece: int, width: int) -> None:
    height, columns = cube_rows(rows), spec.head_dim if spec.rows == 1 else width
    near = min(l0_depth(height, columns), CONTEXT_TILE)
    pypto.set_cube_tile_shapes([height, height], [near, size, piece], [columns, columns])
    if spec.prefill:
        pypto.set_vec_tile_shapes(even(rows, VECTOR_ELEMENTS // width), width)
