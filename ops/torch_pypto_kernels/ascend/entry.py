"""Turns a KernelSpec into a function that PyPTO can compile, interpret and launch."""

import atexit
import tempfile
from types import SimpleNamespace
from typing import Any

import pypto

from ..spec import KernelSpec, Parameter
from ..temporaries import temporaries
from . import blocks, dense, experts, hyper, latent, queueing, tiles
from .loads import bound_loads
from .tensors import Tensors

_FAMILIES = (dense, blocks, latent, experts, hyper)
_KERNELS = {op: kernel for family in _FAMILIES for op, kernel in family.KERNELS.items()}
_DTYPES = {
    "bfloat16": "DT_BF16",
    "float16": "DT_FP16",
    "float32": "DT_FP32",
    "int32": "DT_INT32",
    "int8": "DT_INT8",
}


def _declare(parameter: Parameter) -> str:
    axes = ", ".join("pypto.STATIC" if size else "pypto.DYNAMIC" for size in parameter.shape)
    return f"{parameter.name}: pypto.Tensor([{axes}], pypto.{_DTYPES[parameter.dtype]})"


def jit(spec: KernelSpec, run_mode: pypto.RunMode, **options: dict[str, Any]) -> Any:
    """Takes the spec's parameters, then its `temporaries`.

    `options` are `pypto.frontend.jit`'s.
    """
    # PyPTO parses a kernel's parameters from its source and allows none to be optional, so the
    # entry point is written out for the tensors that this spec has.
    parameters = [*spec.parameters, *(each.parameter(spec) for each in temporaries(spec))]
    names = [parameter.name for parameter in parameters]
    source = (
        f"def {spec.op}({', '.join(map(_declare, parameters))}):\n"
        f"    kernel.record({', '.join(names)})\n"
    )
    file = tempfile.NamedTemporaryFile("w", prefix="torch_pypto-", suffix=".py")  # noqa: SIM115
    file.write(source)
    file.flush()
    # PyPTO reads the file whenever it compiles, and a launched kernel is never collected.
    atexit.register(file.close)

    def record(*tensors: pypto.Tensor) -> None:
        if run_mode == pypto.RunMode.NPU:
            bound_loads()
        pypto.experimental.set_operation_options(combine_axis=False)  # 0.2.1 turns it on
        tiles.cube_cores.set(spec.cube_cores)
        t = Tensors(**dict(zip(names, tensors, strict=True)))
        if spec.chunked:
            queueing.reserve_a_full_batch(t.unread)
        _KERNELS[spec.op](t, spec)

    scope: dict[str, Any] = {"pypto": pypto, "kernel": SimpleNamespace(record=record)}
    exec(compile(source, file.name, "exec"), scope)
    runtime_options = {"run_mode": run_mode, **queueing.runtime_options(spec)}
    return pypto.frontend.jit(runtime_options=runtime_options, **options)(scope[spec.op])
