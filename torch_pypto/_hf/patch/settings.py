"""What `patch` was asked for, and what the user has been told since."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._ops.families import CONTRACTS
from ..._runtime import events
from ..._runtime.choice import candidates, fallback
from ..._runtime.errors import ExecutorError, Reason, Refusal, announce

_EXECUTOR_AT = {name: contract.names.index("executor") for name, contract in CONTRACTS.items()}


@dataclass
class Settings:
    executor: str = "auto"
    strict: bool = False
    replays: bool = False
    told: set[Refusal] = field(default_factory=set)

    def refuse(self, refusals: list[Refusal]) -> None:
        """Raises under `strict`. Otherwise warns, once for each cause."""
        if not self.strict and torch.compiler.is_compiling():
            for refusal in refusals:
                _warn_while_tracing(refusal.detail)
            return
        events.refused(refusals)
        new = [refusal for refusal in refusals if self.strict or refusal not in self.told]
        self.told.update(new)
        announce(new, self.strict)

    def preferred(self, device: torch.device) -> str:
        return candidates(self.executor, device)[0]

    def launch(self, op: Callable[..., Tensor], name: str, args: list[Any]) -> Tensor:
        """Calls an op with each executor in turn, until one takes it."""
        at = _EXECUTOR_AT[name]
        before, after = args[:at], args[at + 1 :]
        if torch.compiler.is_compiling() and not self.strict:
            return op(*before, self.executor, *after)
        executors = candidates(self.executor, args[0].device)
        while executors != ("reference",):
            refusals = []
            for executor in executors:
                try:
                    return op(*before, executor, *after)
                except ExecutorError as error:  # raised before anything is written
                    refusals.append(error.refusal)
            self.refuse(refusals)
            executors = (fallback(executor),)
        return op(*before, "reference", *after)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_tracing(detail: str) -> None:
    """Dynamo runs this as it traces, whereas a warning of its own would break the graph."""
    announce([Refusal(Reason.MODULE, detail)], strict=False)
