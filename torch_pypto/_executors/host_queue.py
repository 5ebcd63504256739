"""Lets a decode step issue all its `cpu` ops first, and then run them back to back.

A layer's weights push the interpreter and the dispatcher out of the processor's caches, so the
Python between two layers runs several times slower than the same Python in a row.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .. import _host


class _State(threading.local):
    def __init__(self) -> None:
        self.queue = _host.Queue()
        self.is_deferring = False


state = _State()


def flush() -> None:
    """Runs what this thread has queued."""
    state.queue.run(torch.get_num_threads())


def stop_deferring() -> None:
    """For the rest of the `deferred` block, results may be read as usual."""
    state.is_deferring = False
    flush()


def _is_watched() -> bool:
    """A mode may read an op's result as it returns, and a profiler should see the op's own time."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._autograd._profiler_enabled()
        or torch._C._is_tracing()
    )


@contextmanager
def deferred(is_wanted: bool = True) -> Iterator[None]:
    """Within it, nothing but another op may use an op's tensors until `flush` has been called.

    `deferred(False)` within it makes ops run as they are called again.
    """
    before = state.is_deferring
    try:
        state.is_deferring = is_wanted and not _is_watched()
        yield
    finally:
        state.is_deferring = before
        flush()
