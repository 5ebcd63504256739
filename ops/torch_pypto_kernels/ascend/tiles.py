"""Tile sizes for the A2 and A3."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import pypto

from ..spec import CONTEXT_TILE, KernelSpec

# Of the kernel that is being recorded. PyPTO keeps its own tile settings in the same way.
cube_cores: ContextVar[int] = ContextVar("cube_cores")

# PyPTO 0.2.1 chooses the bound itself.
_BOUNDS_TASKS = "pg_upper_bound" in inspect.signature(pypto.set_pass_options).parameters
_L0_ELEMENTS = 16 << 10  # half of L0A or L0B in 16-bit elements, so that loads are double-buffered
_L1_INPUTS, _L1_WEIGHTS = 32 << 10, 96 << 10  # together, likewise half of L1
_RUN = 128  # a load takes a multiple of so many 16-bit elements from each row
_VECTOR_ELEMENTS = 8 << 10  # in fp32; a piece holds a few such tiles in its 192 KiB
_RUNNING_SUMS = 10 << 10  # in fp32; a softmax's update holds four such tiles, and more would spill


def _ceil(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def _is_even(total: int, tile: int) -> bool:
    """Whether the last tile's size divides the others'.

    Between two functions, PyPTO notes one writer for each cell of a tensor, and a cell is as large
    as the smallest tile. Tiles that share a cell lose their readers' dependencies. So what another
    function reads without a barrier must be written in even tiles.
    """
    return tile % (total % tile or tile) == 0


def even(total: int, most: int, step: int = 1) -> int:
    """The largest even tile, in whole `step`s."""
    if total <= most:
        return total
    sizes = range(max(most // step, 1) * step, 0, -step)
    return next(n for n in sizes if _is_even(_ceil(total, step) * step, n))


def wave() -> int:
    """Columns that fill every core once."""
    return cube_cores.get() * 256


def columns_for(rows: int, widths: list[int], int8: bool = False, evenly: bool = False) -> int:
    """The output columns of one task, for projections of one input that run side by side.

    A task streams its columns' weights and all the rows, and the slowest core sets the time.
    """

    def cost(columns: int) -> int:
        tasks = sum(_ceil(width, columns) for width in widths)
        return _ceil(tasks, cube_cores.get()) * (columns + max(rows, 8))

    every = range(512 if rows <= 32 else 256, 0, -32 if int8 else -16)  # 32 bytes
    choices = [n for n in every if not evenly or n >= widths[0] or _is_even(widths[0], n)]
    best = min(map(cost, choices))
    # Compiling takes as long as there are tiles in L0, so a fuller tile is worth a few percent.
    close = [columns for columns in choices if cost(columns) <= 1.06 * best]
    return max(close, key=lambda columns: (columns * _near(rows, columns), -cost(columns)))


def _near(rows: int, columns: int) -> int:
    """The depth of a tile in L0."""
    return min(_power_of_two_within(_L0_ELEMENTS // max(rows, columns)), 256)


def _depth_in_l0(rows: int, columns: int, packing: int) -> int:
    return _near(_ceil(rows, 16 * packing) * 16 * packing, columns) * packing


def _deepest(rows: int, columns: int, int8: bool) -> int:
    """Of one task. Its steps through L0 are written out, with variables on a stack of 32 KiB."""
    return (160 if rows <= 32 else 128) * _depth_in_l0(rows, columns, 2 if int8 else 1)


def depths_for(rows: int, depth: int, columns: int, int8: bool = False) -> list[range]:
    """A deep product is the sum of several, which bounds the size of a task's code."""
    parts, step = _ceil(depth, _deepest(rows, columns, int8)), 512 if int8 else 256
    each = _ceil(depth, parts * step) * step
    return [range(first, min(first + each, depth)) for first in range(0, depth, each)]


def most_joined(rows: int, depth: int, columns: int, int8: bool = False) -> int:
    """How many of a product's tasks may run as one."""
    return max(_deepest(rows, columns, int8) // depth, 1)


def for_projection(rows: int, depth: int, columns: int, int8: bool = False) -> None:
    """Each load costs a trip to memory, so the few rows of input come in deeper tiles."""
    rows, packing = _ceil(rows, 16) * 16, 2 if int8 else 1
    room_rows = _ceil(rows, 16 * packing) * 16 * packing
    near = _depth_in_l0(rows, columns, packing)
    step, whole = max(near, _RUN * packing), _ceil(depth, near) * near
    weights = _L1_WEIGHTS * packing // columns // step * step
    weights = min(weights, _L1_INPUTS * packing // room_rows // step * step, whole)
    inputs = min(_L1_INPUTS * packing // room_rows // weights, _ceil(depth, weights)) * weights
    # Left to itself PyPTO pairs tasks that share their input, and half of the cores then idle.
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([rows, rows], [near, inputs, weights], [columns, columns])


def for_attention(rows: int) -> None:
    rows = _ceil(rows, 16) * 16
    pypto.set_cube_tile_shapes([rows, rows], [128, 128], [128, 128])


def for_whole_rows(width: int) -> None:
    """For a reduction along the row."""
    pypto.set_vec_tile_shapes(1, even(width, _VECTOR_ELEMENTS, 16))


@contextmanager
def for_quantizing(width: int) -> Iterator[None]:
    """One task for each row. PyPTO would cut a long chain, or a row of several tiles, in parts."""
    for_whole_rows(width)
    if _BOUNDS_TASKS:
        pypto.set_options(pass_options={"pg_upper_bound": 40000})  # a task's most cycles
    pypto.set_pass_options(sg_set_scope=2 if width > _VECTOR_ELEMENTS else -1)
    yield
    pypto.set_pass_options(sg_set_scope=-1)


def for_columns(rows: int, columns: int) -> None:
    """For elementwise work on a projection's result, cut as its tasks are."""
    pypto.set_vec_tile_shapes(even(rows, _VECTOR_ELEMENTS // columns), columns)


def for_heads(heads: int, head_dim: int) -> None:
    pypto.set_vec_tile_shapes(1, min(heads, _VECTOR_ELEMENTS // head_dim), head_dim)


def for_scores(rows: int, positions: int) -> None:
    pypto.set_vec_tile_shapes(even(rows, 2 * _VECTOR_ELEMENTS // positions), positions)


def stretch_for(spec: KernelSpec) -> int:
    """The positions that a decode step takes in one turn of its loop."""
    return 4 * CONTEXT_TILE if spec.whole_tiles or spec.head_major else CONTEXT_TILE


def bundle_stretch_for(spec: KernelSpec) -> int:
    """Turns join the running softmax one by one, and a lone token has no work to hide that."""
    size = stretch_for(spec)
    return 2 * size if spec.rows == 1 and size > CONTEXT_TILE else size


def for_softmax(spec: KernelSpec, rows: int, positions: int, width: int) -> None:
    """A tile keeps the heads of a KV head together where it can, as they are stored together."""
    group = spec.heads // spec.kv_heads
    most = min(2 * _VECTOR_ELEMENTS // positions, _RUNNING_SUMS // width)
    tile = even(rows, most, group if group <= 2 * _VECTOR_ELEMENTS // positions else 1)
    pypto.set_vec_tile_shapes(tile, positions)


def for_keys(spec: KernelSpec, rows: int, piece: int, width: int) -> None:
    """One token is spread over many cores. A batch has work enough, and shares its loads."""
    rows = _ceil(rows, 16) * 16
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1 if spec.rows == 1 else 4})
    near = 64 if width % 128 or piece > 128 else 128
    columns = min(piece, 256)
    pypto.set_cube_tile_shapes([rows, rows], [near, width], [columns, columns])


def for_values(spec: KernelSpec, rows: int, size: int, piece: int, width: int) -> None:
    rows = _ceil(rows, 16) * 16
    columns = spec.head_dim if spec.rows == 1 else width
    near = min(_near(rows, columns), CONTEXT_TILE)
    pypto.set_cube_tile_shapes([rows, rows], [near, size, piece], [columns, columns])
