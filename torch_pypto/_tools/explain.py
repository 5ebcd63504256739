"""`explain`: what fused, where it ran, and why the rest did not."""

import sys
import types
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .._ops.families import CONTRACTS
from .._runtime import events
from .._runtime.errors import FusionError, FusionWarning, Refusal


class Fused(NamedTuple):
    op: str
    executor: str
    calls: int


@dataclass(frozen=True)
class Report:
    """`str(report)` is the table."""

    fused: tuple[Fused, ...]
    refusals: tuple[Refusal, ...] = field(repr=False)

    @classmethod
    def of(cls, record: events.Record) -> "Report":
        fused = (Fused(*launch, calls) for launch, calls in Counter(record.launches).items())
        return cls(tuple(fused), tuple(dict.fromkeys(record.refusals)))

    def __str__(self) -> str:
        lines = (
            table([("op", "executor", "calls"), *self.fused]) if self.fused else ["Nothing fused."]
        )
        if self.refusals:
            lines += ["", "Not fused:"]
        for refusal in self.refusals:
            lines.append(f"  {refusal.reason.value}: {refusal.detail}")
            lines += [f"    at {refusal.source}"] if refusal.source else []
        return "\n".join(lines)


class FusedLayers(NamedTuple):
    """How many of a model's layers ran fused in one step, and where."""

    layers: int
    layers_fused: int
    executors: list[str]

    @classmethod
    def of(cls, step: Report, model: Any) -> "FusedLayers":
        starts, ends = Counter[str](), Counter[str]()
        for op, executor, calls in step.fused:
            starts[executor] += calls * CONTRACTS[op].starts_layer
            ends[executor] += calls * CONTRACTS[op].ends_layer
        fused = +min(starts, ends, key=Counter.total)
        return cls(model.config.get_text_config().num_hidden_layers, fused.total(), list(fused))

    def __str__(self) -> str:
        where = f" on {' and '.join(self.executors)}" if self.executors else ""
        return f"{self.layers_fused} of {self.layers} layers fused{where}"


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _is_patched(model: object) -> bool:
    patching = sys.modules.get("torch_pypto._hf.patch")
    return (
        patching is not None and isinstance(model, torch.nn.Module) and patching.is_patched(model)
    )


def compiled_apart(model: Callable[..., Any], executor: str) -> Callable[..., Any]:
    """Dynamo counts recompiles for each code object, so this one leaves the user's count alone."""
    from .._compiler.backend import Options, fuse

    def backend(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        fused, refusals = fuse(module, inputs, Options(executor))

        def run(*args: Any) -> Any:
            events.refused(refusals)
            return fused.forward(*args)

        return run

    def call(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(fresh, backend=backend)


def observe(run: Callable[[], Any]) -> Report:
    with torch.no_grad(), warnings.catch_warnings(), events.record() as record:
        warnings.simplefilter("ignore", FusionWarning)
        with suppress(FusionError):  # a strict model stops at its first refusal, which is recorded
            run()
    return Report.of(record)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls the model once, without gradients, prints what fused, and returns that report.

    A patched model is called as it is. Anything else goes through the backend.
    """
    target = model if _is_patched(model) else compiled_apart(model, "auto")
    report = observe(lambda: target(*args, **kwargs))
    print(report)
    return report
