"""Turns a KernelSpec into a function that PyPTO can compile, interpret and launch."""

import atexit
import tempfile
from collections.abc import Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import pypto

from . import formats, queueing
from .loads import bound_loads
from .pieces import tiles
from .pieces.adapters import Adapter
from .pieces.grouped.codes import Codes
from .pieces.projections import Weight
from .pieces.tensors import Tensors
from .spec import KernelSpec, Parameter

_WEIGHT_PARTS = "_weight", "_weight_scale", "_bias", "_weight_order"
_DTYPES = {
    "bfloat16": "DT_BF16",
    "float16": "DT_FP16",
    "float32": "DT_FP32",
    "int32": "DT_INT32",
    "int8": "DT_INT8",
    "uint8": "DT_UINT8",
}


def _declare(parameter: Parameter) -> str:
    axes = ", ".join("pypto.STATIC" if size else "pypto.DYNAMIC" for size in parameter.shape)
    return f"{parameter.name}: pypto.Tensor([{axes}], pypto.{_DTYPES[parameter.dtype]})"


def _parameters(spec: KernelSpec) -> Iterator[Parameter]:
    yield from spec.parameters
    for temporary in spec.temporaries:
        shape = temporary.shape(0 if spec.chunked else spec.rows)
        yield Parameter(temporary.name, temporary.dtype, tuple(n or None for n in shape))


def _with_weights(spec: KernelSpec, given: dict[str, pypto.Tensor]) -> Tensors:
    dtype, weights = given[spec.parameters[0].name].dtype, {}
    for each in spec.weights:
        values, scale, bias, order = (given.pop(each.name + x, None) for x in _WEIGHT_PARTS)
        weight = Weight(each.format, each.quantizes_inputs, dtype, values, scale, bias)
        if each.is_grouped:
            book = import_module(f"{formats.__name__}.{each.format}").CODEBOOK
            codes = Codes(book, values, scale, order, values.shape[0] * values.shape[1])
            weight = weight._replace(scale=None, codes=codes)
        weights[each.name] = weight
    for name, scale in spec.adapters:
        adapter = Adapter(given.pop(f"{name}_adapter_a"), given.pop(f"{name}_adapter_b"), scale)
        weights[name] = weights[name]._replace(adapter=adapter)
    return Tensors(**given, **weights)


def jit(spec: KernelSpec, run_mode: pypto.RunMode, **options: dict[str, Any]) -> Any:
    """Takes the spec's parameters, then its `temporaries`.

    `options` are `pypto.frontend.jit`'s.
    """
    # PyPTO parses a kernel's parameters from its source and allows none to be optional, so the
    # entry point is written out for the tensors that this spec has.
    parameters = [*_parameters(spec)]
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
        t = _with_weights(spec, dict(zip(names, tensors, strict=True)))
        if spec.chunked:
            queueing.reserve_a_full_batch(t.unread)
        getattr(import_module(f"{__package__}.{spec.family}.kernels"), spec.op)(t, spec)

    scope: dict[str, Any] = {"pypto": pypto, "kernel": SimpleNamespace(record=record)}
    exec(compile(source, file.name, "exec"), scope)
    runtime_options = {"run_mode": run_mode, **queueing.runtime_options(spec)}
    return pypto.frontend.jit(runtime_options=runtime_options, **options)(scope[spec.op])
