"""Which executor runs a call."""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._ops.contract import Arguments, Contract, Sizes
from .._ops.operands import Operands
from .errors import Reason, Refusal

Runner = Callable[[Arguments], Tensor]

# Each executor's module in `_executors`, which is imported when it is first tried.
_MODULES = {
    "ascend": "ascend.launch",
    "ascend-cann": "ascend.cann",
    "sim": "ascend.sim",
    "cpu": "cpu",
    "triton": "triton",
    "reference": "reference",
}
NAMES = ("auto", *_MODULES)
AUTO = {"cpu": ("cpu",), "npu": ("ascend", "triton"), "cuda": ("triton",)}
_FALLBACKS = {"ascend-cann": "ascend"}


class Executor(Protocol):
    """What an executor's module defines. Neither function may read a tensor's values."""

    def declines(self, contract: Contract, call: Operands) -> str | None:
        """Why it cannot run this call, if it cannot. Sizes may be symbolic."""

    def prepare(self, contract: Contract, call: Operands, sizes: Sizes) -> Runner:
        """A function that runs every call with this one's signature, and holds no tensor of it."""


class Choice(NamedTuple):
    """`refusal` says why the executor is not the one that was asked for."""

    name: str
    refusal: Refusal | None = None


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"executor must be one of {', '.join(NAMES)} and is {name!r}")


def load(name: str) -> Executor:
    return import_module(f"torch_pypto._executors.{_MODULES[name]}")


def candidates(executor: str, device: torch.device) -> tuple[str, ...]:
    """What is tried in turn, with no warning. Where `auto` has nothing, `cpu` will say why."""
    return AUTO.get(device.type, ("cpu",)) if executor == "auto" else (executor,)


def preferred(executor: str, device: torch.device) -> str:
    return candidates(executor, device)[0]


def fallback(name: str) -> str:
    """What is tried where an executor declines."""
    return _FALLBACKS.get(name, "reference")


def choose(contract: Contract, call: Operands) -> Choice:
    """Resolves `call.executor`, dropping to its `fallback` where that executor declines."""
    check_name(call.executor)
    names, refusal = candidates(call.executor, getattr(call, contract.names[0]).device), None
    while True:
        causes = []
        for name in names:
            if (why := load(name).declines(contract, call)) is None:
                return Choice(name, refusal)
            causes.append(f"the {name} executor cannot run {contract.name}: {why}")
        names, refusal = (fallback(name),), Refusal(Reason.EXECUTOR, "; ".join(causes))
