"""Tile sizes for hyper-connections, compressors and the attention over their entries."""

import math

import pypto

from ..pieces import tiles

# The depth of one task of the product with `mix_weight`, which has too few rows to split by.
MIX_DEPTH = 2048
# Entries that attention takes in one turn, where it takes them all.
ENTRY_CHUNK = 256


def _aligned(count: int) -> int:
    """Whole blocks of 32 bytes, in fp32."""
    return count + -count % 8


def for_widening(rows: int, depth: int) -> None:
    pypto.set_vec_tile_shapes(min(rows, 16), min(depth, 1024 if rows > 1 else MIX_DEPTH))


def for_mixes(rows: int, count: int) -> None:
    pypto.set_vec_tile_shapes(min(rows, 16), _aligned(count))


def for_mix_parts(parts: int, rows: int, count: int) -> None:
    pypto.set_vec_tile_shapes(parts, _aligned(min(rows, 16) * count))


def for_sinkhorn(rows: int, streams: int) -> None:
    """Each token's matrix takes instructions of its own, so few share a core.

    With many tokens PyPTO would join small tiles, and write out the long code of each.
    """
    pypto.set_vec_tile_shapes(min(rows, 4) if rows <= 16 else 16, streams, _aligned(streams))


def for_streams(rows: int, hidden: int) -> None:
    """For weighted sums of the streams, column by column."""
    tiles.for_columns(rows, tiles.even(hidden, 512, 16))


def columns_for_heads(rows: int, width: int) -> int:
    """A projection's tasks end where heads do, so that a head's norm waits for its own only."""
    most = 512 if rows <= 32 else 256
    return min(width * max(most // width, 1), most)


def for_compressing(rate: int, width: int) -> None:
    """A group's positions stay together, and its columns are spread."""
    pypto.set_vec_tile_shapes(rate, min(width, max(4096 // rate // 16, 1) * 16))


def for_keys(heads: int, width: int) -> None:
    """All heads against 128 gathered rows, as a task of its own."""
    tiles.for_scores(heads, width)
    heads, depth = heads + -heads % 16, math.gcd(width, 512)
    pypto.set_pass_options(cube_l1_reuse_setting={-1: 1})
    pypto.set_cube_tile_shapes([heads, heads], [min(depth, 128), depth], [128, 128])


def for_values(tokens: int, heads: int, width: int) -> None:
    """Leaves the vector tile in which whole heads are merged and turned."""
    tiles.for_columns(heads, width)
    heads, columns = heads + -heads % 16, min(width, 128 if tokens == 1 else 256)
    pypto.set_cube_tile_shapes([heads, heads], [64, 128], [columns, columns])
