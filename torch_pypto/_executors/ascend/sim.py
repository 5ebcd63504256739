"""The `sim` executor: the PyPTO kernels, in PyPTO's interpreter on the host."""

import threading

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.spec import KernelSpec

from ..._ops.contract import Arguments, Contract, Sizes
from ..._ops.families import CONTRACTS
from ..._ops.operands import Operands
from ..._runtime import native
from ..._runtime.choice import Runner
from ..._runtime.shared import Shared
from . import lowering
from .buckets import padded
from .pypto import calculator, interpreter
from .pypto.worker import Worker

_CALLS_PER_WORKER = 64  # PyPTO keeps some of every graph that it has seen


class _Interpreter:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._calls = 0

    def __call__(
        self, spec: KernelSpec, tensors: dict[str, Tensor], results: list[str]
    ) -> dict[str, Tensor]:
        with self._lock:
            library = calculator.build()
            if self._worker is None or not self._worker.alive or self._calls >= _CALLS_PER_WORKER:
                if self._worker is not None:
                    self._worker.close()
                self._worker, self._calls = Worker(), 0
            self._calls += 1
            # Pickling a view would take along all the storage behind it.
            compact = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            return self._worker.call(interpreter.interpret, spec, compact, results, library)


_interpret = _Interpreter()


def _with_spare_row(tensors: dict[str, Tensor], caches: list[str]) -> dict[str, Tensor]:
    """Sends padding rows to a row beyond the caches, where they are dropped.

    The device's `scatter_update` skips a negative index, but the interpreter's stops there and
    loses every later row.
    """
    slots = {name: tensor for name, tensor in tensors.items() if name.endswith("slots")}
    real = [(each[:, 0] >= 0).tolist() for each in slots.values()]
    if all(each == sorted(each, reverse=True) for each in real):
        return tensors
    spare = max(len(tensors[name]) for name in caches)
    longer = {name: padded(tensors[name], spare + 1) for name in caches}
    return tensors | longer | {name: each.where(each >= 0, spare) for name, each in slots.items()}


def _changes(target: Tensor, result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    before, after = target.view(torch.int16), result[: len(target)].view(torch.int16)
    changed = before != after
    return before, changed, after[changed]


def interpret(spec: KernelSpec, tensors: dict[str, Tensor]) -> None:
    """Writes what a launch of the kernel on these tensors writes."""
    caches = [name for name in CONTRACTS[spec.op].written if name in tensors]
    results = _interpret(spec, _with_spare_row(tensors, caches), ["out", *caches])
    # The two caches may overlap, as generate_batch's do, so only what changed is copied back.
    changes = [_changes(tensors[name], result) for name, result in results.items()]
    for target, changed, values in changes:
        target[changed] = values


def declines(contract: Contract, call: Operands) -> str | None:
    device = call.first().device
    if device.type != "cpu":
        return f"the tensors are on {device}: move the model to cpu"
    return lowering.declines(contract, call)


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    lower = lowering.Lowering(contract, sizes)

    def run(args: Arguments) -> Tensor:
        native.reader(contract).check_indices(args)
        call = contract.bind(args)
        out = lower.new_result(call)
        out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).min)
        interpret(*lower(call, out, Shared()))
        return out[: sizes["tokens"]]

    return run
