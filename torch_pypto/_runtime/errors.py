"""Why something did not fuse, and how the user hears of it."""

import enum
import warnings
from collections.abc import Iterable
from dataclasses import dataclass


class FusionError(RuntimeError):
    """Something did not fuse under `strict=True`, or a fused op failed `verify`."""


class FusionWarning(UserWarning):
    """Something did not fuse, or fell to the `reference` executor. The result is still right."""


class CacheFullError(RuntimeError):
    """A PagedCache with `max_pages` has no room for a step. The cache is as it was."""


class Reason(enum.Enum):
    """The kinds of refusal."""

    PATTERN = "pattern"
    ESCAPE = "escape"
    MASK = "mask"
    CACHE = "cache"
    DTYPE = "dtype"
    GRADIENT = "gradient"
    MODULE = "module"
    TRACE = "trace"
    EXECUTOR = "executor"


@dataclass(frozen=True)
class Refusal:
    """One thing that did not fuse. `source` is the user's line or module, where one is known."""

    reason: Reason
    detail: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.detail} ({self.source})" if self.source else self.detail


class DeclinedError(Exception):
    """Abandons an attempt to fuse. Never reaches the user."""

    def __init__(self, reason: Reason, detail: str, source: str = "") -> None:
        super().__init__(detail)
        self.refusal = Refusal(reason, detail, source)


class ExecutorError(ValueError):
    """The executor that an op was given cannot run the call."""


def announce(refusals: Iterable[Refusal], strict: bool) -> None:
    """Raises or warns once for all of `refusals`, if there are any."""
    if not (causes := "; ".join(dict.fromkeys(map(str, refusals)))):
        return
    if strict:
        raise FusionError(
            f"torch_pypto did not fuse everything, and strict=True: {causes}. "
            "Without strict, that part takes a slower way."
        )
    message = f"torch_pypto did not fuse everything: {causes}. The result is right, only slower."
    warnings.warn(message, FusionWarning, stacklevel=2)
