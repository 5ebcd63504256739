"""What `patch` was asked for, and what the user has been told since."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .. import _events
from .._errors import ExecutorError, Reason, Refusal, announce
from .._executors.choice import candidates, fallback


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
        _events.refused(refusals)
        new = [refusal for refusal in refusals if self.strict or refusal not in self.told]
        self.told.update(new)
        announce(new, self.strict)

    def call(self, op: Callable[..., Tensor], *args: Any, after: Sequence[Any] = ()) -> Tensor:
        """Calls an op with the arguments before the executor, and those `after` it."""
        if torch.compiler.is_compiling() and not self.strict:
            return op(*args, self.executor, *after)
        executors = candidates(self.executor, args[0].device)
        while executors != ("reference",):
            refusals = []
            for executor in executors:
                try:
                    return op(*args, executor, *after)
                except ExecutorError as error:  # raised before anything is written
                    refusals.append(error.refusal)
            self.refuse(refusals)
            executors = (fallback(executor),)
        return op(*args, "reference", *after)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_while_tracing(detail: str) -> None:
    """Dynamo runs this as it traces, whereas a warning of its own would break the graph."""
    announce([Refusal(Reason.MODULE, detail)], strict=False)
