"""Tile sizes for Gated DeltaNet."""

import pypto

from ..pieces.tiles import VECTOR_ELEMENTS, join_vector_tasks
from .spec import SPAN, DeltaSpec


def for_copies(rows: int) -> None:
    pypto.set_vec_tile_shapes(rows, min(VECTOR_ELEMENTS // rows, 2048))


def for_convolving(rows: int) -> None:
    """A tile holds whole heads, and there is one for each tap."""
    join_vector_tasks(2)
    rows = min(rows, 32)
    pypto.set_vec_tile_shapes(rows, min(VECTOR_ELEMENTS // 2 // rows, 1024))


def for_one_token(spec: DeltaSpec) -> None:
    """A state's columns are independent, and a task holds four tiles of them."""
    pypto.set_vec_tile_shapes(spec.key_dim, min(spec.value_dim, 64))


def for_a_span() -> None:
    """In fp32, an operand's tile fills half of its L0."""
    pypto.set_vec_tile_shapes(SPAN, 128)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([128, 128], [64, 64], [128, 128])
