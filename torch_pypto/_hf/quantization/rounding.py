"""Finds the codes and scales for a matrix of floats."""

import torch
from torch import Tensor

from ..._ops.weights import INT4, INT8, LEAST_GROUP, Format, Weight

_FORMATS = {8: INT8, 4: INT4}
_CHUNK_ELEMENTS = 1 << 18  # of a weight, that are in fp32 at once
_GROUP = 32
# How many steps from 0 a group's largest element is tried at. It lies on the side that has 8.
_REACHES = 7, 22 / 3, 23 / 3, 8, 25 / 3, 26 / 3, 9


def format_with(bits: int) -> Format:
    if type(bits) is not int or bits not in _FORMATS:
        raise ValueError(f"bits must be 8 or 4, and is {bits!r}")
    return _FORMATS[bits]


def blank(matrix: Tensor, form: Format, dtype: torch.dtype) -> Weight:
    """What `encode` fills."""
    *rows, inputs = matrix.shape
    values = matrix.new_empty(*rows, inputs // form.per_element, dtype=form.dtype)
    if form is INT8:
        return Weight(form, values, matrix.new_empty(*rows, 1, dtype=torch.float32))
    groups = inputs // (LEAST_GROUP if inputs % _GROUP else _GROUP)
    return Weight(form, values, matrix.new_empty(*rows, groups, dtype=dtype))


def _int4(groups: Tensor, dtype: torch.dtype, importance: Tensor) -> tuple[Tensor, Tensor]:
    """groups: [rows, groups, size]. Each reach gives codes, and least squares their best scale."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, -high, -low)
    units = (groups / peak).nan_to_num_()
    weighed, most, best = units * importance, torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in _REACHES:
        codes = (units * reach).round_().clamp_(-8, 7)
        overlap = (weighed * codes).sum(-1, keepdim=True)
        step = overlap / codes.square_().mul_(importance).sum(-1, keepdim=True)
        is_better = (explained := step * overlap) > most
        most, best = explained.where(is_better, most), step.where(is_better, best)
    scale = (best * peak).to(dtype)
    codes = (groups / scale).nan_to_num_().round_().clamp_(-8, 7)
    return INT4.pack(codes.add_(8).flatten(1)), scale[..., 0]


def encode(
    matrix: Tensor, form: Format, dtype: torch.dtype, importance: Tensor | None = None
) -> Weight:
    """Of a matrix or a stack. In four bits, `importance` weighs each input's squared error.

    transformers reads a scale in the model's `dtype`, so only those mean the same everywhere.
    """
    weight, inputs = blank(matrix, form, dtype), matrix.shape[-1]
    assert weight.scale is not None
    importance = torch.ones(inputs, device=matrix.device) if importance is None else importance
    importance = importance.to(matrix.device, torch.float32).view(weight.scale.shape[-1], -1)
    count, whole = max(_CHUNK_ELEMENTS // inputs, 1), (matrix, weight.values, weight.scale)
    for rows, values, scale in zip(*(x.flatten(0, -2).split(count) for x in whole), strict=True):
        if form is INT8:
            values[:], scale[:] = INT8.encode(rows, dtype)[1:3]
        else:
            groups = rows.float().unflatten(1, importance.shape)
            values[:], scale[:] = _int4(groups, dtype, importance)
    return weight
