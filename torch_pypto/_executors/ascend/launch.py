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
from functools import cache

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.spec import KernelSpec

from ..._ops.contract import Arguments, Contract, Sizes
from ..._ops.operands import Operands
from ..._runtime.choice import Runner
from ..._runtime.progress import elapsed
from ..._runtime.shared import shared_by
from . import lowering
from .buckets import padded_count
from .npu import card, workspace
from .pypto import package

_OUTPUT_VARIABLE = "TILE_FWK_OUTPUT_DIR"

# PyPTO's recorder and each kernel's argument buffer are shared by all threads.
_launching = threading.Lock()


class _Compiled:
    """Compiled by its first launch."""

    def __init__(self, spec: KernelSpec) -> None:
        if not os.environ.get(_OUTPUT_VARIABLE):  # PyPTO would build in ./output, and leave it
            os.environ[_OUTPUT_VARIABLE] = folder = tempfile.mkdtemp(prefix="torch_pypto-")
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        pypto = package.load()
        from torch_pypto_kernels.ascend.entry import jit

        self._is_compiled = False
        self._function = jit(spec, pypto.RunMode.NPU)

    def launch(self, kernel: lowering.Kernel, device: torch.device) -> None:
        # PyPTO keeps only the address, and another thread could be given that before the launch.
        held = []

        def allocate(size: int) -> int:
            held.append(workspace.at_least(size, device))
            # Reading the handle empties the task queue, where the memory's last user may still be.
            _ = card.torch_npu().npu.current_stream().npu_stream
            return held[-1].data_ptr()

        self._function.alloc = allocate
        try:
            with nullcontext() if self._is_compiled else elapsed(f"Compiling {kernel.spec.title}"):
                self._function(*kernel.with_temporaries().values())
        finally:
            del self._function.alloc
        self._is_compiled = True


@cache
def _compiled(spec: KernelSpec, chip: str) -> _Compiled:
    """PyPTO compiles for the chip that it finds."""
    return _Compiled(spec)


def launch(kernel: lowering.Kernel, device: torch.device, chip: str) -> None:
    """PyPTO takes its stream from the current card, which must be `device`."""
    with _launching:
        _compiled(kernel.spec, chip).launch(kernel, device)


def _with_padding(hidden: Tensor, previous: Tensor | None) -> Tensor:
    """The previous layer's whole result, if `hidden` is its real rows. That saves a copy."""
    if previous is None or not hidden.is_contiguous() or hidden.data_ptr() != previous.data_ptr():
        return hidden
    fits = (padded_count(len(hidden)), *hidden.shape[1:]) == previous.shape
    return previous if fits and hidden.dtype == previous.dtype else hidden


def declines(contract: Contract, call: Operands) -> str | None:
    device = call.first().device
    if device.type != "npu":
        return f"the tensors are on {device}: move the model to npu, or use `sim` without a card"
    return card.problem(device) or lowering.declines(contract, call) or card.claim(device)


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    device, npu = call.first().device, card.torch_npu().npu
    lower, chip = lowering.Lowering(contract, sizes, card.cube_cores(device)), card.chip(device)

    def run(args: Arguments) -> Tensor:
        call, shared = contract.bind(args), shared_by(args)
        card.check_formats(call.tensors())
        latest: dict[str, Tensor] = shared.once("latest", dict)
        if call.hidden is not None:
            call.hidden = _with_padding(call.hidden, latest.get("hidden"))
        with npu.device(device):
            launch(lower(call, out := lower.new_result(call), shared), device, chip)
        if contract.ends_layer:
            latest["hidden"] = out
        return out[: sizes["tokens"]]

    return run
