"""Tile sizes for Gated DeltaNet."""

import pypto

from ..pieces.tiles import VECTOR_ELEMENTS, join_vector_tasks
from .spec import SPAN, DeltaSpec

_MOST_HEADS = 4


def for_copies(rows: int) -> None:
    pypto.set_vec_tile_shapes(rows, min(VECTOR_ELEMENTS // rows, 2048))


def for_convolving(rows: int, key_dim: int) -> None:
    """A tile holds whole heads and all of the kernel's taps. A task has one for each tap."""
    rows = min(max(rows, 8), 32)
    pypto.set_vec_tile_shapes(rows, VECTOR_ELEMENTS // 2 // rows // key_dim * key_dim)


def for_windows(spec: DeltaSpec) -> None:
    join_vector_tasks(1 if spec.rows == 1 else 4)


def head_groups(spec: DeltaSpec) -> list[range]:
    """The value heads of one token that share a task, and with it their query and key.

    Each load costs more than a head's arithmetic, and each task costs a scheduler its time.
    """
    size = max(n for n in range(1, _MOST_HEADS + 1) if spec.group % n == 0)
    return [range(first, first + size) for first in range(0, spec.value_heads, size)]


def state_columns(spec: DeltaSpec) -> int:
    """A state's columns are independent. A task holds five tiles of so many."""
    return max(n for n in range(16, 65, 16) if spec.value_dim % n == 0)


def for_a_span() -> None:
    """In fp32, an operand's tile fills half of its L0."""
    pypto.set_vec_tile_shapes(SPAN, 128)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([128, 128], [64, 64], [128, 128])
