"""The `ascend` executor: the PyPTO kernels, on torch_npu's current stream.

PyPTO launches from the calling thread, after torch_npu's task queue has handed all earlier work to
the runtime. That keeps the order and does not wait for the card. The launch cannot itself be put
in that queue: it needs the GIL, which torch_npu holds while it waits for the queue.
"""

import atexit
import os
import shutil
import tempfile
import threading
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec

from ..._ops.contract import Arguments, Contract, Sizes
from ..._ops.operands import Operands
from ..._runtime.choice import Runner
from ..._runtime.progress import elapsed
from ..._runtime.shared import STEP_TENSORS, Shared, shared_by
from . import families, lowering
from .npu import card, workspace
from .pypto import package

_OUTPUT_VARIABLE = "TILE_FWK_OUTPUT_DIR"

# PyPTO's recorder and each kernel's argument buffer are shared by all threads.
_launching = threading.Lock()


class _Kernel:
    """Compiled by its first launch."""

    def __init__(self, spec: KernelSpec) -> None:
        if not os.environ.get(_OUTPUT_VARIABLE):  # PyPTO would build in ./output, and leave it
            os.environ[_OUTPUT_VARIABLE] = folder = tempfile.mkdtemp(prefix="torch_pypto-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        pypto = package.load()
        from torch_pypto_kernels.ascend.entry import jit

        self._spec, self._compiled = spec, False
        self._function = jit(spec, pypto.RunMode.NPU)

    def launch(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        # PyPTO keeps only the address, and another thread could be given that before the launch.
        held = []

        def allocate(size: int) -> int:
            held.append(workspace.at_least(size, device))
            # Reading the handle empties the task queue, where the memory's last user may still be.
            _ = card.torch_npu().npu.current_stream().npu_stream
            return held[-1].data_ptr()

        self._function.alloc = allocate
        try:
            with nullcontext() if self._compiled else elapsed(f"Compiling {self._spec.title}"):
                self._function(*lowering.with_temporaries(self._spec, tensors).values())
        finally:
            del self._function.alloc
        self._compiled = True


@cache
def _kernel(spec: KernelSpec, chip: str) -> _Kernel:
    """PyPTO compiles for the chip that it finds."""
    return _Kernel(spec)


def _lowered(call: Operands, out: Tensor, shared: Shared) -> dict[str, Tensor]:
    """The kernel's arguments. Those that a step's layers share are lowered for the first only."""
    if call.query_starts is not None and "o_weight" not in vars(call):
        return lowering.kernel_tensors(call, out)  # `query_starts` decides the query's view too
    cache = vars(call).get("key_cache")
    form = tuple(call.tensors()), call.window, cache is None or (cache.shape, cache.stride())
    first: dict[str, Tensor] = shared.once(form, dict)
    if not first:
        first.update(lowering.kernel_tensors(call, out))
        return first
    own = {name: value for name, value in vars(call).items() if name not in STEP_TENSORS}
    return first | lowering.kernel_tensors(Operands(**own), out)


def _with_padding(hidden: Tensor, previous: Tensor | None) -> Tensor:
    """The previous layer's whole result, if `hidden` is its real rows. That saves a copy."""
    if previous is None or not hidden.is_contiguous() or hidden.data_ptr() != previous.data_ptr():
        return hidden
    fits = lowering.padded_shape([*hidden.shape]) == [*previous.shape]
    return previous if fits and hidden.dtype == previous.dtype else hidden


def declines(contract: Contract, call: Operands) -> str | None:
    device = getattr(call, contract.names[0]).device
    if device.type != "npu":
        return f"the tensors are on {device}"
    return card.problem(device) or families.declines(contract, call) or card.claim(device)


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    shape, dtype = contract.result_type(call, sizes)
    padded, device = lowering.padded_shape(shape), getattr(call, contract.names[0]).device
    npu = card.torch_npu().npu
    family = families.BY_OP[contract.name]
    # The other families see to the sharing themselves.
    lower: Any = _lowered if family is lowering else family.kernel_tensors
    kernel = None

    def run(args: Arguments) -> Tensor:
        nonlocal kernel
        call, shared = contract.bind(args), shared_by(args)
        card.check_formats(call.tensors())
        latest: dict[str, Tensor] = shared.once("latest", dict)
        if "hidden" in vars(call):
            call.hidden = _with_padding(call.hidden, latest.get("hidden"))
        # PyPTO takes its stream from the current card, wherever the tensors are.
        with npu.device(device):
            out = torch.empty(padded, dtype=dtype, device=device)
            tensors = lower(call, out, shared)
            with _launching:
                if kernel is None:
                    spec = family.kernel_spec(contract, call, sizes, tensors)
                    spec = replace(spec, cube_cores=card.cube_cores(device))
                    kernel = _kernel(spec, card.chip(device))
                kernel.launch(tensors, device)
        if "down_weight" in tensors:
            latest["hidden"] = out
        return out[: shape[0]]

    return run
