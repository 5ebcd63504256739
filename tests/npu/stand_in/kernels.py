"""Replaces `LaunchKernelTorch`, the call with which PyPTO compiles and launches a kernel."""

import ctypes
from typing import NamedTuple

import torch
from torch_pypto_kernels.spec import KernelSpec

from torch_pypto._contracts import dense
from torch_pypto._contracts.registry import CONTRACTS
from torch_pypto._executors import sim
from torch_pypto._pypto import package

from . import device


class Launch(NamedTuple):
    spec: KernelSpec
    kernel: object
    stream: int
    current_card: int
    addresses: dict[str, int]


WORKSPACE = 4096  # bytes that each launch asks for, and overwrites
launches = []
_specs = {}


def by_reference(spec, tensors):
    """Computes what the kernel does from its own arguments, faster than the interpreter."""
    contract, named = CONTRACTS[spec.op], dict(tensors)
    out = named.pop("out")
    tokens = len(named["lengths" if "lengths" in named else "hidden"])
    for name in ("hidden", "attended", "cos", "sin", "slots", "lengths"):
        if name in named:
            named[name] = named[name][:tokens].flatten(1)
    for name in named:
        if name.endswith(("_norm", "_bias")):
            named[name] = named[name][0]
        elif name.endswith("_scale"):
            named[name] = named[name].T
    if "key_cache" in named:
        # Without `page` the kernel only writes, for which any page size will do.
        size = len(named["page"]) if "page" in named else 1
        for name in ("key_cache", "value_cache"):
            if spec.head_major:
                named[name] = named[name].view(-1, spec.kv_heads, size, spec.head_dim)
                named[name] = named[name].transpose(1, 2)
            else:
                named[name] = named[name].view(-1, size, spec.kv_heads, spec.head_dim)
        if "slots" in named:
            row, rows = named["slots"][:, 0], size * (spec.kv_heads if spec.head_major else 1)
            named["slots"] = (row // rows * size + row % rows).where(row >= 0, -1)
    if "lengths" in named:
        named["lengths"] = named["lengths"][:, 0]
    if "query" in named:
        named["query"] = named["query"].view(-1, spec.heads, spec.head_dim)[:tokens]
    if "query_tiles" in named:
        sequence, _, live, *_ = named["query_tiles"].T
        counts = torch.zeros(len(named["block_table"]) + 1, dtype=live.dtype)
        named["query_starts"] = counts.index_add(0, sequence + 1, live).cumsum(0)
    result = contract.reference(contract.bind(contract.positional(vars(spec) | named)))
    out.view(-1)[: result.numel()] = result.flatten()


def compute(spec, tensors):
    (by_reference if spec.op in dense.CONTRACTS else sim.interpret)(spec, tensors)


def while_launching():
    """Stands for another thread, which may run whenever PyPTO calls back into Python."""


def _launch(kernel, stream, tensors, declared):
    spec = _specs[kernel]
    named = {each.name: tensor for each, tensor in zip(declared, tensors, strict=True)}
    for parameter in spec.parameters:
        tensor = named[parameter.name]
        assert tensor.is_npu and tensor.is_contiguous()
        assert tensor.dtype == getattr(torch, parameter.dtype)
        # On a card, a static axis of another size is read out of bounds.
        assert all(n in (None, size) for n, size in zip(parameter.shape, tensor.shape, strict=True))
    addresses = {name: tensor.data_ptr() for name, tensor in named.items()}
    launches.append(Launch(spec, kernel, stream, torch.npu.current_device(), addresses))
    on_host, chosen, workspace = device.on_host(named), compute, kernel.alloc(WORKSPACE)
    while_launching()

    def work():
        ctypes.memset(workspace, 0xFF, WORKSPACE)
        chosen(spec, on_host)

    device.launch(stream, work)


def install():
    package.load().pypto_impl.LaunchKernelTorch = _launch
    from torch_pypto_kernels.ascend import entry

    jit = entry.jit

    def remembering_jit(spec, *args, **kwargs):
        kernel = jit(spec, *args, **kwargs)
        _specs[kernel] = spec
        return kernel

    entry.jit = remembering_jit
