"""Finds and imports the `pypto` package."""

import logging
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType

VERSION = "0.2.0"


@cache
def problem() -> str | None:
    """Why PyPTO cannot be used, if it cannot. Imports nothing."""
    try:
        found = metadata.distribution("pypto")
    except metadata.PackageNotFoundError:
        return f"PyPTO is not installed (pip install pypto=={VERSION})"
    if not Path(str(found.locate_file("pypto/frontend"))).exists():
        return (
            "the installed `pypto` is another project of that name, with no pypto.frontend "
            f"(replace it: pip install --force-reinstall pypto=={VERSION})"
        )
    if found.version != VERSION:
        return f"PyPTO {found.version} is installed, and the kernels need {VERSION}"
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
