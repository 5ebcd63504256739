"""The `sim` executor: the PyPTO kernels, in PyPTO's interpreter on the host."""

import threading

import torch
from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec

from .. import _host
from .._contracts.contract import Arguments, Contract, Sizes
from .._contracts.operands import Operands
from .._pypto import calculator, interpreter, lowering
from .._pypto.worker import Worker
from .choice import Runner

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


def _with_spare_row(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Sends padding rows to a row beyond the cache, where they are dropped.

    The device's `scatter_update` skips a negative index, but the interpreter's stops there and
    loses every later row.
    """
    if "slots" not in tensors:
        return tensors
    real = (tensors["slots"][:, 0] >= 0).tolist()
    if real == sorted(real, reverse=True):
        return tensors
    slots, spare = tensors["slots"], len(tensors["key_cache"])
    caches = {
        name: torch.cat([tensors[name], tensors[name][:1]]) for name in ("key_cache", "value_cache")
    }
    return tensors | caches | {"slots": slots.where(slots >= 0, spare)}


def _changes(target: Tensor, result: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    before, after = target.view(torch.int16), result[: len(target)].view(torch.int16)
    changed = before != after
    return before, changed, after[changed]


def declines(contract: Contract, call: Operands) -> str | None:
    device = getattr(call, contract.names[0]).device
    return lowering.declines(call) if device.type == "cpu" else f"the tensors are on {device}"


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    native = _host.Op(contract.names, contract.defaults)
    shape, dtype = contract.result_type(call, sizes)

    def run(args: Arguments) -> Tensor:
        native.check_indices(args)
        call = contract.bind(args)
        out = torch.full(lowering.padded_shape(shape), torch.nan, dtype=dtype, device="cpu")
        tensors = lowering.kernel_tensors(call, out)
        spec = lowering.kernel_spec(contract, call, sizes, tensors)
        results = _interpret(spec, _with_spare_row(tensors), ["out", *contract.written])
        # The two caches may overlap, as generate_batch's do, so only what changed is copied back.
        changes = [_changes(tensors[name], result) for name, result in results.items()]
        for target, changed, values in changes:
            target[changed] = values
        return out[: shape[0]]

    return run
