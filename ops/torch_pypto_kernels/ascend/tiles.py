"""Tile sizes for the A2 and A3: 24 cube cores, 48 vector cores."""

import pypto

CUBE_CORES = 24
_L0_ELEMENTS = 16 << 10  # half of L0A or L0B in 16-bit elements, so that loads are double-buffered
_L1_ELEMENTS = 120 << 10  # likewise for L1
_VECTOR_ELEMENTS = 8 << 10  # in fp32; a piece holds a few such tiles in its 192 KiB

CONTEXT_TILE = 128

RUNTIME_OPTIONS = {"stitch_function_max_num": 1024}


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def columns_for(rows: int, widths: list[int]) -> int:
    """The output columns of one task, for projections of one input that run side by side.

    A task streams its columns' weights and all the rows, and the slowest core sets the time.
    """

    def cost(columns: int) -> int:
        tasks = sum(_ceil(width, columns) for width in widths)
        return _ceil(tasks, CUBE_CORES) * (columns + max(rows, 8))

    return min(range(512 if rows <= 32 else 256, 0, -16), key=cost)


def for_projection(rows: int, depth: int, columns: int) -> None:
    rows = _ceil(rows, 16) * 16
    near = min(_power_of_two_within(_L0_ELEMENTS // max(rows, columns)), 128)
    far = min(_power_of_two_within(_L1_ELEMENTS // (rows + columns)), _ceil(depth, near) * near)
    pypto.set_cube_tile_shapes([rows, rows], [near, far], [columns, columns])


def for_attention(rows: int) -> None:
    rows = _ceil(rows, 16) * 16
    pypto.set_cube_tile_shapes([rows, rows], [128, 128], [128, 128])


def for_whole_rows(width: int) -> None:
    """For a reduction along the row."""
    pypto.set_vec_tile_shapes(1, min(width, _VECTOR_ELEMENTS))


def for_columns(rows: int, columns: int) -> None:
    """For elementwise work on a projection's result, cut as its tasks are."""
    pypto.set_vec_tile_shapes(min(rows, _VECTOR_ELEMENTS // columns), columns)


def for_heads(heads: int, head_dim: int) -> None:
    pypto.set_vec_tile_shapes(1, min(heads, _VECTOR_ELEMENTS // 2 // head_dim), head_dim)


def for_scores(rows: int) -> None:
    pypto.set_vec_tile_shapes(min(rows, _VECTOR_ELEMENTS // CONTEXT_TILE), CONTEXT_TILE)
