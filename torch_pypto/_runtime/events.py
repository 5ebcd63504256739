"""Lets `explain`, `check`, `profile` and tests see what really ran."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .._ops.contract import Arguments, Contract
from .errors import Refusal


class Launch(NamedTuple):
    """One call of a fused op, about to run."""

    contract: Contract
    executor: str
    args: Arguments


# Wraps a launch: it must call its second argument once, and return the result.
Interceptor = Callable[[Launch, Callable[[], Tensor]], Tensor]


@dataclass(eq=False)
class Record:
    """The (op, executor) of each launch in order, and the refusals on the way."""

    launches: list[tuple[str, str]] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)


# Process-wide, since generation often runs in another thread.
interceptors: list[Interceptor] = []
records: list[Record] = []


@contextmanager
def intercept(interceptor: Interceptor) -> Iterator[None]:
    interceptors.append(interceptor)
    try:
        yield
    finally:
        interceptors.remove(interceptor)


def refused(refusals: Iterable[Refusal]) -> None:
    for found in records:
        found.refusals.extend(refusals)


@contextmanager
def record() -> Iterator[Record]:
    """Unlike an interceptor, this leaves ops to run exactly as they otherwise would."""
    found = Record()
    records.append(found)
    try:
        yield found
    finally:
        records.remove(found)
