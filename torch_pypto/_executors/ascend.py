"""The `ascend` executor: the PyPTO kernels, on torch_npu's current stream."""

import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec

from .._contracts.contract import Arguments, Contract, Sizes
from .._contracts.operands import Operands
from .._pypto import lowering, package
from .choice import Runner

# PyPTO's recorder and each kernel's argument buffer are shared by all threads.
_launching = threading.Lock()


@cache
def _kernel(spec: KernelSpec, device: torch.device) -> Any:
    pypto = package.load()
    from torch_pypto_kernels.ascend.entry import jit

    return jit(spec, pypto.RunMode.NPU)


def machine_problem(device: torch.device) -> str | None:
    """Why no kernel can run on this device, if none can."""
    return package.problem()


def declines(contract: Contract, call: Operands) -> str | None:
    device = getattr(call, contract.names[0]).device
    return lowering.declines(call) if device.type == "npu" else f"the tensors are on {device}"


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    shape, dtype = contract.result_type(call, sizes)
    padded, device = lowering.padded_shape(shape), getattr(call, contract.names[0]).device

    def run(args: Arguments) -> Tensor:
        call = contract.bind(args)
        out = torch.empty(padded, dtype=dtype, device=device)
        tensors = lowering.kernel_tensors(call, out)
        with _launching:
            _kernel(lowering.kernel_spec(contract, call, sizes, tensors), device)(*tensors.values())
        return out[: shape[0]]

    return run
