"""Prices a kernel with PyPTO's A2/A3 cost model."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec

from ...._ops.checks import check
from ...._ops.contract import Contract
from ...._ops.operands import Operands
from ...._runtime.timeline import Level, Timeline
from .. import families, lowering
from . import package, reports
from .worker import Worker

CAVEAT = "modelled for an Ascend A2, not measured"


class Kernel(NamedTuple):
    """A kernel and its arguments. Only indices steer it, so the rest are on `meta`."""

    spec: KernelSpec
    tensors: dict[str, Tensor]


class Keep(NamedTuple):
    """Where PyPTO's own files go, and whether the graph after each pass is among them."""

    folder: Path
    passes: bool = False


class Price(NamedTuple):
    cycles: int
    timeline: Timeline


def kernel_for(contract: Contract, call: Operands) -> Kernel:
    """The kernel that `ascend` would launch for this call."""
    sizes = check(contract, call)
    if reason := families.declines(contract, call):
        raise ValueError(reason)
    shape, dtype = contract.result_type(call, sizes)
    out = torch.empty(lowering.padded_shape(shape), dtype=dtype, device="meta")
    family = families.BY_OP[contract.name]
    tensors = family.kernel_tensors(call, out)
    steering = {
        name: tensor.clone() if tensor.dtype == torch.int32 else tensor.detach().to("meta")
        for name, tensor in tensors.items()
    }
    return Kernel(family.kernel_spec(contract, call, sizes, tensors), steering)


def _configure(cube_cores: int, dump_passes: bool) -> None:
    """The cost model ignores `set_global_config`. It reads a file, once, as PyPTO is imported."""
    config = json.loads(package.file("lib/configs/tile_fwk_config.json").read_bytes())
    config["global"]["platform"]["dump_source_location"] = dump_passes
    simulation = config["global"]["simulation"]
    simulation["draw_function_graph"] = False
    # A short run would otherwise shell out to `python3` for plots of its own.
    simulation["args"].append("Model.drawPngThresholdCycle=0")
    # Each of the model's schedulers has four cube cores and eight vector cores.
    simulation["args"].append(f"Model.aicpuMachineNumber={cube_cores // 4}")
    path = Path("config.json").absolute()
    path.write_text(json.dumps(config))
    os.environ["TILEFWK_CONFIG_PATH"] = str(path)


def _run(kernel: Kernel, dump_passes: bool) -> Path:
    """Inside a new Worker. Returns the folder of reports."""
    _configure(kernel.spec.cube_cores, dump_passes)
    pypto = package.load()
    from torch_pypto_kernels.ascend.entry import jit

    given = lowering.with_temporaries(kernel.spec, kernel.tensors)
    tensors = [torch.empty_like(t, device="cpu") if t.is_meta else t for t in given.values()]
    debug_options = {"compile_debug_mode": int(dump_passes)}
    compiled = jit(kernel.spec, pypto.RunMode.SIM, debug_options=debug_options)
    # The model copies each argument twice, though of floats it reads only the dynamic sizes.
    static = {name for name, _, shape in kernel.spec.parameters if None not in shape}
    stand_ins = [
        t.new_zeros([1] * t.dim()) if given[name].is_meta and name in static else t
        for name, t in zip(given, tensors, strict=True)
    ]
    run = compiled._run_with_cpu
    compiled._run_with_cpu = lambda *_: run([pypto.from_torch(t) for t in stand_ins], [])
    compiled(*tensors)
    return Path(pypto.pypto_impl.LogTopFolder())


def price(kernel: Kernel, level: Level = Level.OFF, keep: Keep | None = None) -> Price:
    """Compiles the kernel and runs the model, which at a real model's size takes minutes."""
    with Worker() as worker:
        folder = worker.call(_run, kernel, keep is not None and keep.passes)
        title = f"{kernel.spec.op}: {CAVEAT}"
        found = Price(reports.total_cycles(folder), reports.timeline(folder, title, level))
        if keep is not None:
            keep.folder.mkdir(exist_ok=True)
            shutil.move(folder, keep.folder / kernel.spec.op)
        return found
