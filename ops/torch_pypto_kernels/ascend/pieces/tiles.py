"""Tile sizes for the A2 and A3. `int8` says that a product's operands are."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import pypto

# Of the kernel that is being recorded. PyPTO keeps its own tile settings in the same way.
cube_cores: ContextVar[int] = ContextVar("cube_cores")

# PyPTO 0.2.1 chooses the bound itself.
_BOUNDS_TASKS = "pg_upper_bound" in inspect.signature(pypto.set_pass_options).parameters
_L0_ELEMENTS = 16 << 10  # half of L0A or L0B in 16-bit elements, so that loads are double-buffered
_L1_ELEMENTS = 128 << 10  # likewise half of L1
_RUN = 128  # a load takes a multiple of so many 16-bit elements from each row
VECTOR_ELEMENTS = 8 << 10  # in fp32; a piece holds a few such tiles in its 192 KiB
_MOST_JOINED = 4  # vector tasks, whose code is written out one after another


def ceil_div(a: int, b: int) -> int:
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
    return next(n for n in sizes if _is_even(ceil_div(total, step) * step, n))


def cube_rows(rows: int) -> int:
    """The height of a cube tile."""
    return min(rows + -rows % 16, 128)


def join_vector_tasks(count: int) -> None:
    """In this loop's body, so many tasks of a kind run as one. Each costs a scheduler its time."""
    # Without the key -2, only tasks that share a neighbour are joined.
    pypto.set_pass_options(vec_nbuffer_setting={-2: 1, -1: min(max(count, 1), _MOST_JOINED)})


def for_each_row(rows: int, most: int = _MOST_JOINED) -> None:
    """In a loop's body with a task for each row. Each task is an edge that a scheduler resolves."""
    if rows > 2 * cube_cores.get():
        join_vector_tasks(min(ceil_div(rows, 2 * cube_cores.get()) + 1, most))


def wave() -> int:
    """Columns that fill every core once."""
    return cube_cores.get() * 256


def _task_widths(rows: int, int8: bool) -> range:
    """The widest first, in steps of 32 bytes."""
    return range(512 if rows <= 32 else 256, 0, -32 if int8 else -16)


def columns_for(rows: int, widths: list[int], int8: bool = False, evenly: bool = False) -> int:
    """The output columns of one task, for projections of one input that run side by side.

    A task streams its columns' weights and all the rows, and the slowest core sets the time.
    """

    def cost(columns: int) -> int:
        tasks = sum(ceil_div(width, columns) for width in widths)
        return ceil_div(tasks, cube_cores.get()) * (columns + max(rows, 16))

    every = _task_widths(rows, int8)
    choices = [n for n in every if not evenly or n >= widths[0] or _is_even(widths[0], n)]
    best = min(map(cost, choices))
    # Compiling takes as long as there are tiles in L0, so a fuller tile is worth a few percent.
    close = [columns for columns in choices if cost(columns) <= 1.06 * best]
    return max(close, key=lambda columns: (columns * l0_depth(rows, columns), -cost(columns)))


def columns_for_experts(rows: int, widths: list[int], experts: int, int8: bool) -> int:
    """As `columns_for`, where so many experts run side by side and no barrier ends a wave.

    The schedulers set the pace, so the tasks are the widest that give each core two.
    """
    choices = [n for n in _task_widths(rows, int8) if widths[0] % n == 0 and n >= 128]
    enough = (n for n in choices if experts * sum(widths) // n >= 2 * cube_cores.get())
    return next(enough, 0) or columns_for(rows, widths * min(experts, 8), int8, evenly=True)


def l0_depth(rows: int, columns: int) -> int:
    """The depth of a tile in L0."""
    return min(_power_of_two_within(_L0_ELEMENTS // max(rows, columns)), 256)


def _packed_l0_depth(rows: int, columns: int, packing: int) -> int:
    return l0_depth(ceil_div(rows, 16 * packing) * 16 * packing, columns) * packing


def _narrow_l0_depth(rows: int) -> int:
    return min(256, 8192 // cube_rows(rows))


def _most_steps(rows: int) -> int:
    """Of one task through L0. They are written out, with variables on a stack of 32 KiB."""
    return 160 if rows <= 32 else 128


def _deepest(rows: int, columns: int, int8: bool) -> int:
    return _most_steps(rows) * _packed_l0_depth(rows, columns, 2 if int8 else 1)


def _split_k(depth: int, deepest: int, step: int) -> list[range]:
    size = ceil_div(depth, ceil_div(depth, deepest) * step) * step
    return [range(first, min(first + size, depth)) for first in range(0, depth, size)]


def depths_for(rows: int, depth: int, columns: int, int8: bool) -> list[range]:
    """A deep product is the sum of several, which bounds the size of a task's code."""
    return _split_k(depth, _deepest(rows, columns, int8), 512 if int8 else 256)


def narrow_depths_for(rows: int, depth: int) -> list[range]:
    return _split_k(depth, _most_steps(rows) * _narrow_l0_depth(rows), 256)


def most_joined(rows: int, depth: int, columns: int, int8: bool = False) -> int:
    """How many of a product's tasks may run as one."""
    return max(_deepest(rows, columns, int8) // depth, 1)


def for_projection(rows: int, depth: int, columns: int, int8: bool = False) -> None:
    """Each load costs a trip to memory, so the two operands share L1 as takes the fewest."""
    rows, packing = ceil_div(rows, 16) * 16, 2 if int8 else 1
    room_rows = ceil_div(rows, 16 * packing) * 16 * packing
    near = _packed_l0_depth(rows, columns, packing)
    step = max(near, _RUN * packing)
    depths = [*range(step, depth, step), ceil_div(depth, near) * near]
    fitting = [
        (inputs, weights)
        for weights in depths
        for inputs in range(weights, depth + weights, weights)
        if room_rows * inputs + columns * weights <= _L1_ELEMENTS * packing
    ]
    inputs, weights = min(fitting, key=lambda pair: sum(ceil_div(depth, n) for n in pair))
    # Left to itself PyPTO pairs tasks that share their input, and half of the cores then idle.
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([rows, rows], [near, inputs, weights], [columns, columns])


def for_narrow_projection(rows: int, columns: int = 16, fp32: bool = True) -> None:
    """Few outputs and perhaps fp32: the smallest tasks spread them best."""
    rows, near = cube_rows(rows), _narrow_l0_depth(rows)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([rows, rows], [near, (4 if fp32 else 8) * near], [columns, columns])


def for_adapter(rows: int, rank: int, columns: int) -> None:
    """Back up from an adapter's rank, perhaps in fp32."""
    rows, deep = cube_rows(rows), min(rank + -rank % 16, 64)
    columns = min(columns + -columns % 16, 512 if rows <= 32 else 256)
    pypto.set_cube_tile_shapes([rows, rows], [16, deep], [columns, columns])


@contextmanager
def kept() -> Iterator[None]:
    """Puts back the vector tile, if one is set."""
    tile = pypto.get_vec_tile_shapes()
    yield
    if tile:
        pypto.set_vec_tile_shapes(*tile)


@contextmanager
def as_one_task(is_wanted: bool = True) -> Iterator[None]:
    """The vector operations that are connected. PyPTO would make a task for each result."""
    pypto.set_pass_options(sg_set_scope=3 if is_wanted else -1)
    yield
    pypto.set_pass_options(sg_set_scope=-1)


def for_whole_rows(width: int) -> None:
    """For a reduction along the row."""
    pypto.set_vec_tile_shapes(1, even(width, VECTOR_ELEMENTS, 16))


def keep_chains_whole() -> None:
    """In this loop's body. PyPTO would cut a long chain of vector operations into several tasks."""
    if _BOUNDS_TASKS:
        pypto.set_options(pass_options={"pg_upper_bound": 40000})  # a task's most cycles


@contextmanager
def for_quantizing(width: int) -> Iterator[None]:
    """One task for each row. PyPTO would cut a row of several tiles in parts."""
    with kept():
        for_whole_rows(width)
        keep_chains_whole()
        pypto.set_pass_options(sg_set_scope=2 if width > VECTOR_ELEMENTS else -1)
        yield
        pypto.set_pass_options(sg_set_scope=-1)


def for_columns(rows: int, columns: int) -> None:
    """For elementwise work on a projection's result, cut as its tasks are."""
    pypto.set_vec_tile_shapes(even(rows, VECTOR_ELEMENTS // columns), columns)


def for_sum_of_rows(rows: int, width: int) -> None:
    rows = min(rows, 32)
    pypto.set_vec_tile_shapes(rows, even(width, VECTOR_ELEMENTS // max(rows, 8), 16))


def for_heads(heads: int, head_dim: int) -> None:
    pypto.set_vec_tile_shapes(1, min(heads, VECTOR_ELEMENTS // head_dim), head_dim)


def for_scores(rows: int, positions: int) -> None:
    pypto.set_vec_tile_shapes(even(rows, 2 * VECTOR_ELEMENTS // positions), positions)


def for_choice(width: int) -> None:
    """A sort or a gather needs its whole row."""
    pypto.set_vec_tile_shapes(1, width + -width % 8)
