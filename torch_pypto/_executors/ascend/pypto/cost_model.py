"""Prices a kernel with PyPTO's A2/A3 cost model."""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import torch

from ...._ops.contract import Contract
from ...._ops.operands import Operands
from ...._runtime.timeline import Level, Timeline
from ..lowering import Kernel, lower
from . import package, reports
from .worker import Worker

CAVEAT = "modelled for an Ascend A2, not measured"


class Keep(NamedTuple):
    """Where PyPTO's own files go, and whether the graph after each pass is among them."""

    folder: Path
    passes: bool = False


class Price(NamedTuple):
    cycles: int
    timeline: Timeline
    tasks: reports.Tasks


def kernel_for(contract: Contract, call: Operands) -> Kernel:
    """Only indices steer the model, so the other tensors are on `meta`."""
    spec, tensors = lower(contract, call)
    steering = {
        name: tensor.clone() if tensor.dtype == torch.int32 else tensor.detach().to("meta")
        for name, tensor in tensors.items()
    }
    return Kernel(spec, steering)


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

    given = kernel.with_temporaries()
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
        timeline = reports.timeline(folder, title, level)
        found = Price(reports.total_cycles(folder), timeline, reports.tasks(folder))
        if keep is not None:
            keep.folder.mkdir(exist_ok=True)
            shutil.move(folder, keep.folder / kernel.spec.op)
        return found
