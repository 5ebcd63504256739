"""What PyPTO needs of CANN and of the machine to build a kernel for a card."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..pypto import package

_SYSTEM_PROGRAMS = {"make": "make", "g++": "g++", "ld": "binutils", "objcopy": "binutils"}
_CANN_PROGRAMS = ("bisheng", "ld.lld")
_CROSS_PREFIX = "toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-"


class Requirement(NamedTuple):
    name: str
    found: str | None  # a version or a path
    problem: str | None = None


def _program(name: str, advice: str, label: str = "") -> Requirement:
    found = shutil.which(name)
    missing = f"there is no {name}" if os.sep in name else f"{name} is not on the PATH"
    return Requirement(label or name, found, None if found else f"{missing}: {advice}")


def files() -> Iterator[Requirement]:
    """Each program that PyPTO calls, and the headers."""
    home = os.environ.get("ASCEND_HOME_PATH")
    # Without it PyPTO emits no binary, and then launches a null pointer.
    unset = "ASCEND_HOME_PATH is not set: source CANN's set_env.sh before starting Python"
    yield Requirement("ASCEND_HOME_PATH", home or None, None if home else unset)
    for name in _CANN_PROGRAMS:
        yield _program(name, "install the CANN toolkit")
    for name, system_package in _SYSTEM_PROGRAMS.items():
        yield _program(name, f"install your system's {system_package}")
    if not home:
        return
    # Without the compiler PyPTO only logs a warning, and builds a kernel that traps.
    for name in ("g++", "objcopy"):
        advice = "install the CANN toolkit with its cross compiler for the AI CPU"
        yield _program(str(Path(home, _CROSS_PREFIX + name)), advice, f"the AI CPU's {name}")
    headers = Path(os.environ.get("PTO_TILE_LIB_CODE_PATH", home), "include/pto")
    if headers.is_dir():
        yield Requirement("pto-isa", str(headers))
    else:
        advice = "install pto-isa, or set PTO_TILE_LIB_CODE_PATH to its folder"
        yield Requirement("pto-isa", None, f"there is no {headers}: {advice}")


def _release(version: str) -> tuple[int, ...]:
    """Of versions such as 9.0.0, 8.3.RC1 and 9.1.0-beta.3."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def versions(cann: str, driver: str) -> Iterator[Requirement]:
    """A version is empty where torch_npu cannot tell it."""
    pypto = package.version()
    wanted = package.CANN_RELEASES.get(pypto or "")
    problem = None
    if cann and wanted and _release(cann) != _release(wanted):
        problem = f"CANN is {cann}, and PyPTO {pypto} goes with CANN {wanted}"
    yield Requirement("CANN", cann or None, problem)
    too_old = driver and _release(driver) < (25, 5)
    yield Requirement(
        "driver",
        driver or None,
        f"the driver is {driver}, and PyPTO needs 25.5" if too_old else None,
    )
