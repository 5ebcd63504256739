"""What `patch` was asked for, and what the user has been told since."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._ops.families import CONTRACTS
from ..._runtime import events
from ..._runtime.choice import OR_ANOTHER, fall_back, preferred
from ..._runtime.errors import Reason, Refusal, announce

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

    def launch(self, op: Callable[..., Tensor], name: str, args: list[Any]) -> Tensor:
        """Calls an op on the first executor that takes it."""
        at, device = _EXECUTOR_AT[name], args[0].device

        def on(executor: str) -> Tensor:
            return op(*args[:at], executor, *args[at + 1 :])

        if torch.compiler.is_compiling():  # no executor is asked until the graph runs
            return on(
                preferred(self.executor, device) if self.strict else self.executor + OR_ANOTHER
            )
        return fall_back(self.executor, device, on, self.refuse)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_tracing(detail: str) -> None:
    """Dynamo runs this as it traces, whereas a warning of its own would break the graph."""
    announce([Refusal(Reason.MODULE, detail)], strict=False)
