"""A process of its own for PyPTO's interpreter, compiler and cost model.

They print, write into the working directory, keep global state and may abort.
"""

import atexit
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

# Collecting garbage among torch's modules, as they load and ever after, would slow a short run.
_START = f"import gc; gc.disable(); from {__name__} import serve; gc.freeze(); gc.enable(); serve()"


class PyptoError(RuntimeError):
    """PyPTO refused a kernel, or its process died."""


def _cause(text: str) -> str:
    """PyPTO's messages end in a C++ stack trace."""
    lines = [line for line in text.splitlines() if line.strip()]
    return "\n".join([line for line in lines if not re.match(r"\S+\.so[.\d]*\(", line)][:12])


class Worker:
    """Calls functions in the process. Its folder, with all that they wrote, goes when it closes."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="torch_pypto-")
        self.folder = Path(self._temporary.name)
        self._lock = threading.Lock()
        self._owner = os.getpid()
        # With CANN on the path PyPTO would reach for the card.
        inherited = {k: v for k, v in os.environ.items() if k != "ASCEND_HOME_PATH"}
        environment = inherited | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            "TILE_FWK_OUTPUT_DIR": str(self.folder / "output"),
            "PYPTO_HOME": str(self.folder / "home"),
            "TMPDIR": str(self.folder),
            "ASCEND_PROCESS_LOG_PATH": str(self.folder / "logs"),
        }
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=environment,
            )
        atexit.register(self.close)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and self._process.poll() is None

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """After any failure the worker is closed, since PyPTO's state is then unknown."""
        requests, replies = cast(
            tuple[IO[bytes], IO[bytes]], (self._process.stdin, self._process.stdout)
        )
        with self._lock:
            try:
                pickle.dump((function, args, kwargs), requests)
                requests.flush()
                failure, result = pickle.load(replies)
            except (EOFError, BrokenPipeError):
                log = (self.folder / "log").read_text(errors="replace")
                failure = f"its process ended with status {self._process.wait()}\n{log[-1500:]}"
            except BaseException:
                self.close()
                raise
            if failure is not None:
                self.close()
                raise PyptoError(f"PyPTO failed: {_cause(failure)}")
            return result

    def finish(self) -> None:
        """Lets the process exit, which is when PyPTO completes its reports."""
        self._process.communicate()

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        atexit.unregister(self.close)
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._temporary.cleanup()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        function, args, kwargs = pickle.load(requests)
        reply: tuple[str | None, Any]
        try:
            reply = None, function(*args, **kwargs)
        except Exception as error:
            reply = f"{type(error).__name__}: {error}", None
        pickle.dump(reply, replies)
        replies.flush()
