"""The `triton` executor: the Triton kernels, through CUDA, triton-ascend or the interpreter."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..._ops.contract import Arguments, Contract, Sizes
from ..._ops.operands import Operands
from ..._runtime import native
from ..._runtime.choice import Runner
from ..ascend.npu import card
from . import machine
from .tiles import BY_DEVICE, Tiles

_MOST_HEAD_DIM = 256
_MOST_GROUP = 32
_TAPS = 4
_MOST_POSITIONS = 2**24  # they are compared in fp32

_interpreting = threading.Lock()  # the interpreter patches triton.language while it runs


def _is_read_in_place(name: str) -> bool:
    return name.endswith(("_weight", "_cache"))


def _size_problem(call: Operands, tokens: int, tiles: Tiles) -> str | None:
    tensors = call.tensors()
    columns = tiles.many_tokens.columns
    outputs = {name: (len(x.values) - 1) // columns + 1 for name, x in call.weights().items()}
    qkv = sum(outputs.get(name, 0) for name in ("q", "k", "v", "in_z", "in_b", "in_a"))
    grids = [((tokens - 1) // tiles.many_tokens.rows + 1) * n for n in (qkv, *outputs.values())]
    if "key_cache" in tensors and (head_dim := call.key_cache.shape[3]) > _MOST_HEAD_DIM:
        return f"head_dim is {head_dim}, and the most is {_MOST_HEAD_DIM}"
    if "slots" in tensors:
        grids.append(2 * tokens)
    if "block_table" in tensors:
        _, page_size, kv_heads, head_dim = call.key_cache.shape
        sequences, width = call.block_table.shape
        heads = call.query.shape[1] if "query" in tensors else call.q.values.shape[0] // head_dim
        heads //= 1 + call.q_gated
        if heads // kv_heads > _MOST_GROUP:
            return f"{heads // kv_heads} heads share a KV head, and the most is {_MOST_GROUP}"
        if tokens > 0 and sequences == 0:
            return "block_table has no sequence for the tokens to belong to"
        if width * page_size > _MOST_POSITIONS:
            return f"block_table spans more than {_MOST_POSITIONS} positions"
        grids.append((tokens // tiles.query_rows(head_dim) + sequences) * heads)
    if "recurrent_cache" in tensors:
        (_, heads, key_dim, value_dim), sequences = call.recurrent_cache.shape, len(call.states_to)
        if (taps := call.conv_kernel.shape[1]) != _TAPS:
            return f"conv_kernel has {taps} taps, and its convolution has {_TAPS}"
        if (widest := max(key_dim, value_dim)) > _MOST_HEAD_DIM:
            return f"recurrent_cache has heads of {widest}, and the most is {_MOST_HEAD_DIM}"
        blocks = (value_dim - 1) // tiles.state_columns(key_dim, value_dim) + 1
        key_heads = (len(call.conv_kernel) - heads * value_dim) // (2 * key_dim)
        grids += [sequences * (2 * key_heads + heads), sequences * heads * blocks]
        grids.append(tokens * heads // key_heads)
    if any(programs > tiles.most_programs for programs in grids):
        return f"{tokens} tokens need more than the {tiles.most_programs} programs of one launch"
    return None


def declines(contract: Contract, call: Operands) -> str | None:
    first, tensors = call.first(), call.tensors()
    if (problem := machine.problem(first.device)) is not None:
        return problem
    from .projecting import FORMATS
    from .stages import OPS

    if contract.name not in OPS:
        return "it has no kernel for this op"
    if first.dtype not in (torch.bfloat16, torch.float16):
        return (
            f"its kernels take bfloat16 and float16, not {first.dtype}: "
            "load the model in one of those"
        )
    for name, weight in call.weights().items():
        if weight.format not in FORMATS[first.device.type]:
            return f"{name}_weight is {weight.format}, which it does not take on {first.device}"
    for name, tensor in tensors.items():
        if _is_read_in_place(name) and tensor.stride(-1) != 1:
            return f"the last axis of {name} is not contiguous"
    return _size_problem(call, first.shape[0], BY_DEVICE[first.device.type])


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    from .stages import OPS

    device = call.first().device
    op, tiles = OPS[contract.name], BY_DEVICE[device.type]
    gapped = [
        name
        for name, tensor in call.tensors().items()
        if not (_is_read_in_place(name) or tensor.is_contiguous())
    ]

    def run(args: Arguments) -> Tensor:
        call = contract.bind(args)
        if device.type == "npu":
            card.check_formats(call.tensors())
        context: AbstractContextManager[Any] = _interpreting
        if device.type == "cpu":
            native.reader(contract).check_indices(args)
        else:  # Triton launches on the current device, wherever the tensors are
            context = torch.get_device_module(device).device(device)
        for name in gapped:
            setattr(call, name, getattr(call, name).contiguous())
        with context:
            return op(call, tiles)

    return run
