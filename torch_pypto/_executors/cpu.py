"""The `cpu` executor: the C++ kernels in csrc."""

import os
from functools import partial

import torch
from torch import Tensor

from .. import _host
from .._ops.contract import Arguments, Contract, Sizes
from .._ops.operands import SPECS, Kind, Operands
from .._runtime import native
from .._runtime.choice import Runner

INSTRUCTION_SET_VARIABLE = "TORCH_PYPTO_CPU"


def instruction_set() -> _host.InstructionSet:
    """The widest that this machine runs, unless the environment names another."""
    available = {found.name: found for found in _host.instruction_sets()}
    name = os.environ.get(INSTRUCTION_SET_VARIABLE) or next(iter(available))
    if name not in available:
        raise ValueError(
            f"{INSTRUCTION_SET_VARIABLE} is {name!r}, and this machine runs {', '.join(available)}"
        )
    return available[name]


def _is_large(name: str) -> bool:
    return name.endswith(("_weight", "_cache", "_adapter_a", "_adapter_b"))


def _is_flattened(call: Operands, name: str, tensor: Tensor) -> bool:
    """Whether the kernels read its last two axes as one, as they do scales with their zeros."""
    if name.endswith("_weight_scale"):
        return tensor.dim() > call.tensors()[name.removesuffix("_scale")].dim()
    return name in ("query", "streams")


def _has_gaps(call: Operands, name: str, tensor: Tensor) -> bool:
    """Whether the kernels cannot walk along a row of the tensor."""
    if SPECS[name].kind is Kind.INDEX:
        return False
    if tensor.stride(-1) != 1 and tensor.shape[-1] != 1:
        return True
    is_flattened = _is_flattened(call, name, tensor)
    return is_flattened and tensor.stride(-2) != tensor.shape[-1] and tensor.shape[-2] != 1


def declines(contract: Contract, call: Operands) -> str | None:
    for name, tensor in call.tensors().items():
        if tensor.device.type != "cpu":
            return f"{name} is on {tensor.device}, not on cpu"
        if _is_large(name) and _has_gaps(call, name, tensor):
            return f"the last axis of {name} is not contiguous"
    for name, weight in call.weights().items():
        if weight.format.name not in _host.FORMATS:
            return f"it has no product for {name}'s format, {weight.format.name}"
    return None


class _Runner(_host.Launcher):
    def __call__(self, args: Arguments) -> Tensor:
        batch = _host.Batch()
        out = batch.add(self, args)
        batch.run(torch.get_num_threads())
        return out


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    shape, dtype = contract.result_type(call, sizes)
    allocate = partial(torch.empty, *shape, dtype=dtype, device=torch.device("cpu"))
    formats = {name: weight.format.name for name, weight in call.weights().items()}
    gapped = {contract.names.index(n) for n, t in call.tensors().items() if _has_gaps(call, n, t)}

    def without_gaps(args: Arguments) -> Arguments:
        return tuple(arg.contiguous() if i in gapped else arg for i, arg in enumerate(args))

    example = without_gaps(contract.positional(call))
    adapted = [(name, adapter.scale) for name, adapter in call.given_adapters().items()]
    runner = _Runner(
        native.reader(contract), example, formats, instruction_set(), allocate, adapted
    )
    return (lambda args: runner(without_gaps(args))) if gapped else runner
