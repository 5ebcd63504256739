"""Which executor runs a call."""

from collections.abc import Callable
from importlib import import_module
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from .._ops.contract import Arguments, Contract, Sizes
from .._ops.operands import Operands
from .errors import ExecutorError, Reason, Refusal

T = TypeVar("T")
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
# After a name in an op's call, lets the op drop from that executor as it does from "auto".
OR_ANOTHER = " or another"
_FALLBACKS = {"ascend-cann": "ascend"}


class Executor(Protocol):
    """What an executor's module defines. Neither function may read a tensor's values."""

    def declines(self, contract: Contract, call: Operands) -> str | None:
        """Why it cannot run this call, if it cannot. Sizes may be symbolic."""

    def prepare(self, contract: Contract, call: Operands, sizes: Sizes) -> Runner:
        """A function that runs every call with this one's signature, and holds no tensor of it."""


def check_name(name: str) -> None:
    if name not in NAMES:
        raise ValueError(f"executor must be one of {', '.join(NAMES)} and is {name!r}")


def load(name: str) -> Executor:
    return import_module(f"torch_pypto._executors.{_MODULES[name]}")


def _candidates(executor: str, device: torch.device) -> tuple[str, ...]:
    """What is tried in turn, with no warning. Where `auto` has nothing, `cpu` will say why."""
    return AUTO.get(device.type, ("cpu",)) if executor == "auto" else (executor,)


def preferred(executor: str, device: torch.device) -> str:
    return _candidates(executor, device)[0]


def fall_back(
    executor: str,
    device: torch.device,
    attempt: Callable[[str], T],
    refuse: Callable[[list[Refusal]], None],
) -> T:
    """`attempt(name)` of the first executor for which it raises no ExecutorError.

    That error comes before anything is written. `refuse` hears of each drop, and may raise.
    """
    names = _candidates(executor, device)
    while names != ("reference",):
        causes = []
        for name in names:
            try:
                return attempt(name)
            except ExecutorError as error:
                causes.append(str(error))
        refuse([Refusal(Reason.EXECUTOR, "; ".join(causes))])
        names = (_FALLBACKS.get(name, "reference"),)
    return attempt("reference")


def choose(contract: Contract, call: Operands, refuse: Callable[[list[Refusal]], None]) -> str:
    """The executor that takes the call: `call.executor`, or else what that drops to."""

    def ask(name: str) -> str:
        if (why := load(name).declines(contract, call)) is not None:
            raise ExecutorError(f"the {name} executor cannot run {contract.name}: {why}")
        return name

    check_name(call.executor)
    return fall_back(call.executor, call.first().device, ask, refuse)
