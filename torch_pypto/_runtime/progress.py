"""Shows on a terminal that long work is going on."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# PyPTO holds the GIL while it compiles, so a thread could not tick. This ends with its input.
_CLOCK = """
import select, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
start, done = time.monotonic(), False
while not done:
    print(f"\\r{sys.argv[1]}: {time.monotonic() - start:.0f} s", end="", flush=True)
    done = select.select([sys.stdin], [], [], 1)[0]
print()
"""


@contextmanager
def elapsed(doing: str) -> Iterator[None]:
    """For work that reports no progress of its own."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _CLOCK, doing]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.__stderr__):
        yield
