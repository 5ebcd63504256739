"""FP8 experts that are stored as stacks, which Qwen3-VL has as [experts, inputs, outputs]."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...._ops.weights import FP8
from ..experts import PARTS
from .files import Stored, Tensors
from .parts import E4M3, FLOATS, Parts, blocks, holders
from .projections import ALL, Projection, Scales


def _read(
    stack: Stored, is_turned: bool, expert: int, own: range, rows: slice = ALL, columns: slice = ALL
) -> Tensor:
    """`own` are the projection's rows in the expert's matrix."""
    one, rows = slice(expert, expert + 1), slice(own[rows].start, own[rows].stop)
    if is_turned:
        return stack.read(one, columns, rows)[0].T.contiguous()
    return stack.read(one, rows, columns)[0]


def _projections(
    parts: Parts, part: str, block: list[int], is_turned: bool
) -> Iterator[Projection]:
    codes, order = parts.tensors.pop(f"{parts.name}.{part}"), -1 if is_turned else 1
    rows, inputs = codes.shape[1:][::order]
    outputs, grid = rows // len(PARTS[part]), (blocks(rows, block[0]), blocks(inputs, block[1]))
    scales = parts.take(f"{part}_scale_inv", FLOATS, (codes.shape[0], *grid[::order]))
    if outputs < rows and (outputs % block[0] or rows % 2):
        raise ValueError(f"{codes.name} has a block with both gate and up rows in it")
    codes, down = codes._replace(dtype=torch.uint8), blocks(outputs, block[0])
    for expert in range(codes.shape[0]):
        for i, name in enumerate(PARTS[part]):
            read_codes, read_scales = (
                partial(_read, stack, is_turned, expert, range(i * count, (i + 1) * count))
                for stack, count in ((codes, outputs), (scales, down))
            )
            own = Scales(read_scales, scales.dtype, (down, grid[1]), *block)
            yield Projection(f"{parts.name}.{expert}.{name}", FP8, outputs, inputs, read_codes, own)


def read_stacks(tensors: Tensors, block: list[int] | None) -> Iterator[Projection]:
    """Each expert's projections. Of the two stacks' shapes, only one layout can make sense."""
    for parts in holders(tensors, "down_proj"):
        first, second = (parts.peek(part) for part in PARTS)
        found = [each.shape for each in (first, second) if each and each.dtype == E4M3]
        if block is None or [*map(len, found)] != [3, 3]:
            raise ValueError(f"{parts.name} must have two stacks of e4m3 codes, scaled in blocks")
        is_turned = found[0][1:] != (2 * found[1][2], found[1][1])
        for part in PARTS:
            yield from _projections(parts, part, block, is_turned)
