"""Prices a kernel with PyPTO's A2/A3 cost model. For use inside a Worker."""

from pathlib import Path

import torch
from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec

from . import package


def price(spec: KernelSpec, tensors: dict[str, Tensor]) -> Path:
    """Returns the folder of reports. Only indices are read, so the rest may be on `meta`."""
    pypto = package.load()
    from torch_pypto_kernels.ascend.entry import jit

    real = [torch.empty_like(t, device="cpu") if t.is_meta else t for t in tensors.values()]
    jit(spec, pypto.RunMode.SIM)(*real)
    return Path(pypto.pypto_impl.LogTopFolder())
