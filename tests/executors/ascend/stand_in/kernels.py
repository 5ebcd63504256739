"""Watches `LaunchKernelTorch`, the call with which PyPTO compiles and launches a kernel."""

import ctypes
import itertools
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch_pypto_kernels.ascend.spec import KernelSpec

from torch_pypto._executors.ascend.pypto import package

from . import compiler, device, uncompiled


class Launch(NamedTuple):
    spec: KernelSpec
    kernel: object
    stream: int
    current_card: int
    addresses: dict[str, int]


class Fault(Exception):
    """The emitted code did what would go wrong on a card."""


WORKSPACE = 4096  # bytes that each launch asks for, and overwrites, if nothing is compiled
compiles = True
# For each launch: 0 for the scheduler's order of tasks, or the seed of another.
orders = itertools.repeat(0)
launches = []
sources = {}  # the folder of each compiled kernel's emitted source, by its spec
_specs = {}
_paths = []


def while_launching():
    """Stands for another thread, which may run whenever PyPTO calls back into Python."""


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _build(binary):
    sources[launches[-1].spec] = folder = Path(os.fsdecode(binary)).parent
    library = None
    try:
        path = compiler.build(Path(os.environ["ASCEND_HOME_PATH"]), folder)
        _paths.append(library := ctypes.create_string_buffer(bytes(path)))
        compiler.check_sizes(folder)
    except Exception as error:
        device.failures.append(error)
    return library and ctypes.addressof(library)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _report(fault):
    device.failures.append(Fault(fault.decode()))


def _launch_uncompiled(kernel, stream, named):
    spec, on_host, workspace = _specs[kernel], device.on_host(named), kernel.alloc(WORKSPACE)
    while_launching()

    def work():
        ctypes.memset(workspace, 0xFF, WORKSPACE)
        uncompiled.compute(spec, on_host)

    device.launch(stream, work)


def install():
    native = package.load().pypto_impl
    from torch_pypto_kernels.ascend import entry

    jit, launch = entry.jit, native.LaunchKernelTorch

    def remembering_jit(spec, *args, **kwargs):
        kernel = jit(spec, *args, **kwargs)
        _specs[kernel] = spec
        return kernel

    def watched_launch(kernel, stream, tensors, declared):
        spec = _specs[kernel]
        named = {each.name: tensor for each, tensor in zip(declared, tensors, strict=True)}
        for name, dtype, shape in spec.parameters:
            tensor = named[name]
            assert tensor.is_npu and tensor.is_contiguous()
            assert tensor.dtype == getattr(torch, dtype)
            # On a card, a static axis of another size is read out of bounds.
            assert all(n in (None, size) for n, size in zip(shape, tensor.shape, strict=True))
        addresses = {name: tensor.data_ptr() for name, tensor in named.items()}
        launches.append(Launch(spec, kernel, stream, torch.npu.current_device(), addresses))
        if not compiles:
            return _launch_uncompiled(kernel, stream, named)
        spans = [n for tensor in tensors for n in (tensor.data_ptr(), tensor.nbytes)]
        spans = (ctypes.c_int64 * len(spans))(*spans)
        device.runtime.stand_in_announce(spans, len(tensors), next(orders))
        return launch(kernel, stream, tensors, declared)

    device.runtime.stand_in_set_toolchain(_build, _report)
    entry.jit, native.LaunchKernelTorch = remembering_jit, watched_launch
