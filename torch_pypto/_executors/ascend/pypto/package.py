"""Finds and imports the `pypto` package."""

import logging
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

# Each version that the kernels are written for, and the CANN that it goes with.
CANN_RELEASES = {"0.2.0": "9.0", "0.2.1": "9.1"}
_INSTALL = "pip install pypto==0.2.0"


@cache
def version() -> str | None:
    try:
        return metadata.version("pypto")
    except metadata.PackageNotFoundError:
        return None


@cache
def problem() -> str | None:
    """Why PyPTO cannot be used, if it cannot. Imports nothing."""
    if version() is None:
        return f"PyPTO is not installed ({_INSTALL}, or source the set_env.sh of CANN 9.1)"
    if not file("frontend").exists():
        return (
            "the installed `pypto` is another project of that name, with no pypto.frontend "
            f"(replace it: {_INSTALL} --force-reinstall)"
        )
    if version() not in CANN_RELEASES:
        return f"PyPTO {version()} is installed, and the kernels need {' or '.join(CANN_RELEASES)}"
    return None


def file(name: str) -> Path:
    """A path in the installed package. Imports nothing."""
    return Path(str(metadata.distribution("pypto").locate_file(f"pypto/{name}")))


@cache
def load() -> ModuleType:
    # On import PyPTO sets the root logger to print everything, unless it has a handler already.
    guard = logging.NullHandler()
    logging.root.addHandler(guard)
    try:
        return import_module("pypto")
    finally:
        logging.root.removeHandler(guard)
