"""`torch-pypto` and `python -m torch_pypto`"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from ..._runtime.errors import FusionWarning
from . import chat, check, doctor, explain, fit, generate, quantize, serve, simulate

_COMMANDS = (generate, chat, serve, fit, explain, check, simulate, quantize, doctor)
_EXPECTED = (ImportError, OSError, RuntimeError, ValueError)
_TRACEBACK = "TORCH_PYPTO_TRACEBACK"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {' '.join(message.split())}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-pypto", description="Fused decode for transformers models.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object instead")
        command.set_defaults(run=module.run)
    return parser


def _one_line(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
    text = " ".join(filter(None, map(str.strip, str(error).splitlines())))
    # A config's field of the wrong type raises an error of huggingface_hub's own.
    if text and (
        isinstance(error, _EXPECTED) or type(error).__module__ == "huggingface_hub.errors"
    ):
        return text
    return f"{type(error).__name__}: {text} ({_TRACEBACK}=1 shows where)"


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may have any character
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", FusionWarning)
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {message}", file=sys.stderr
            )
            return options.run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would flush once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get(_TRACEBACK):
            raise
        print(f"error: {_one_line(error)}", file=sys.stderr)
        return 1
