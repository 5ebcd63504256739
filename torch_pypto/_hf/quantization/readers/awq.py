"""Reads AWQ in AutoAWQ's GEMM layout."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ...._ops.weights import UINT4
from . import gptq
from .files import Tensors
from .parts import Options, Parts, blocks, holders, packed_zeros, unknown_option, with_zeros
from .projections import WORD, Expected, Projection

METHOD = "awq"
_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in an int32, of eight outputs' codes
_GEMM = "gemm", "GEMM"


def unsupported(scheme: Options) -> str | None:
    backend = scheme.get("backend")
    other = unknown_option(
        scheme,
        f"{gptq.FREE_OPTIONS} do_fuse fuse_max_seq_len modules_to_fuse sym",
        bits=(4,),
        group_size=gptq.group_sizes(scheme),
        zero_point=(True,),
        version=_GEMM,
        format=_GEMM,
        checkpoint_format=_GEMM,
        backend=[backend] * (backend != "llm-awq"),  # which has a layout of its own
        desc_act=(False,),
        pack_dtype=("int32",),
    )
    return other and f"AWQ with {other}"


def _by_output(fields: Tensor) -> Tensor:
    """[outputs as they are packed, n] -> [outputs, n]"""
    return fields.unflatten(0, (-1, WORD))[:, _PLACES].flatten(0, 1)


def _projection(parts: Parts, scheme: Options) -> Projection:
    stored = parts.take("qweight", (torch.int32,))
    outputs, inputs = stored.shape[1] * WORD, stored.shape[0]
    if inputs % 2:
        raise ValueError(f"{stored.name} has {inputs} rows, and 4-bit codes need an even number")
    scales = gptq.transposed_scales(parts, scheme, outputs, inputs)
    zeros = parts.take("qzeros", (torch.int32,), (blocks(inputs, scales.columns), stored.shape[1]))

    def codes(rows: slice, columns: slice) -> Tensor:
        words = stored.read(columns, slice(rows.start // WORD, rows.stop // WORD))
        even, odd = words.view(torch.uint8).unflatten(0, (-1, 2)).unbind(1)
        low, high = even & 15 | odd << 4, even >> 4 | odd & 0xF0
        return _by_output(torch.stack([low.T.contiguous(), high.T.contiguous()], 1).flatten(0, 1))

    def read_zeros(rows: slice, groups: slice) -> Tensor:
        return _by_output(packed_zeros(partial(zeros.read, groups), 4, rows))

    return Projection(parts.name, UINT4, outputs, inputs, codes, with_zeros(scales, read_zeros))


def expect(scheme: Options, config: Options) -> Expected:
    return gptq.expect({**scheme, "sym": False}, config)


def read(tensors: Tensors, scheme: Options, config: Options) -> Iterator[Projection]:
    return (_projection(parts, scheme) for parts in holders(tensors, "qweight"))
