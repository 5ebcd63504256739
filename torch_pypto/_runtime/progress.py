"""Shows on a terminal that long work is going on."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# PyPTO holds the GIL while it compiles, so a thread could not tick. This ends with its input.
_CLOCK = """
import select, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
start, is_terminal = time.monotonic(), sys.stdout.isatty()
def show():
    text = f"{sys.argv[1]}: {time.monotonic() - start:.0f} s"
    print(f"\\r{text}" if is_terminal else f"{text}\\n", end="", flush=True)
if is_terminal:
    show()
while not select.select([sys.stdin], [], [], 1 if is_terminal else 10)[0]:
    show()
if is_terminal:
    print()
"""


@contextmanager
def elapsed(doing: str, logs: bool = False) -> Iterator[None]:
    """For work that reports no progress of its own. With `logs`, a pipe gets a line every 10 s."""
    if sys.stderr is None or not (logs or sys.stderr.isatty()):
        yield
        return
    command = [sys.executable, "-I", "-S", "-c", _CLOCK, doing]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.__stderr__):
        yield
