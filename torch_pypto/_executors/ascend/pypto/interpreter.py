"""Runs a kernel in PyPTO's interpreter. For use inside a Worker.

PyPTO has no public call for this. The interpreter runs as a part of verification, so this
module reaches into its internals, which is why only known versions are taken.
"""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.spec import KernelSpec

from ..lowering import Kernel
from . import calculator, package


def _verify(
    spec: KernelSpec,
    tensors: dict[str, Tensor],
    results: Collection[str],
    library: Path,
    stage: str,
    passes: list[str],
) -> Path:
    """Returns the folder of PyPTO's reports."""
    pypto = package.load()
    from torch_pypto_kernels.ascend.entry import jit

    native, tensors = pypto.pypto_impl, Kernel(spec, tensors).with_temporaries()
    calculator.load(library)
    kernel = jit(
        spec,
        pypto.RunMode.SIM,
        host_options={"compile_stage": pypto.CompStage[stage]},
        verify_options={"enable_pass_verify": True, "pass_verify_pass_filter": passes},
    )

    def describe(tensor: Tensor, address: int) -> Any:
        return native.DeviceTensorData(pypto.from_torch(tensor).dtype, address, list(tensor.shape))

    inputs = [describe(tensor, tensor.data_ptr()) for tensor in tensors.values()]
    # An argument is written to a file only if it was given something to be compared with.
    goldens = [describe(t, t.data_ptr() if name in results else 0) for name, t in tensors.items()]
    # The stock path copies the inputs with CANN, and without CANN interprets zeros.
    kernel._setup_verify_data = lambda _: native.SetVerifyData(inputs, [], goldens)
    kernel._run_with_cpu = lambda *_: None  # the cost model
    kernel(*tensors.values())
    return max(Path(native.LogTopFolder()).glob("verify*"))


def interpret(
    spec: KernelSpec, tensors: dict[str, Tensor], results: Collection[str], library: Path
) -> dict[str, Tensor]:
    """The tensors named in `results`, as the kernel leaves them."""
    folder = _verify(spec, tensors, results, library, "TENSOR_GRAPH", [])
    found = {}
    for index, (name, like) in enumerate(tensors.items()):
        if name in results:
            (dump,) = folder.glob(f"tensor_graph/tensor_graph~{index}~[0-9]*")
            found[name] = (
                torch.from_file(str(dump), size=like.numel(), dtype=like.dtype)
                .view_as(like)
                .clone()
            )
    shutil.rmtree(folder)
    return found


def compile_verified(
    spec: KernelSpec, tensors: dict[str, Tensor], library: Path, passes: list[str]
) -> Path:
    """Compiles through every pass, interpreting after `passes`. Returns the verdicts' file."""
    folder = _verify(spec, tensors, (), library, "CODEGEN_INSTRUCTION", passes)
    return next(folder.glob("verify*_result_brief.csv"))
