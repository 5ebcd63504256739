"""`torch-pypto` and `python -m torch_pypto`"""

import argparse
import sys
import warnings
from collections.abc import Sequence

from ..._runtime.errors import FusionWarning
from . import check, doctor, explain, generate, quantize, simulate

_COMMANDS = (generate, explain, check, simulate, quantize, doctor)
_EXPECTED = (ImportError, IndexError, OSError, RuntimeError, ValueError)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-pypto", description="Fused decode for transformers models."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object instead")
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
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
    except Exception as error:
        # A config's field of the wrong type raises an error of huggingface_hub's own.
        if not isinstance(error, _EXPECTED) and type(error).__module__ != "huggingface_hub.errors":
            raise
        cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
        print(f"error: {cause}", file=sys.stderr)
        return 1
