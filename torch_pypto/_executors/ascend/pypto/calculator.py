"""The arithmetic library of PyPTO's interpreter, which its wheel ships as source only."""

import ctypes
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from . import package

CACHE_VARIABLE = "TORCH_PYPTO_CACHE"
TOOLS = ("cmake", "make", "c++")
_LIBRARY = "libtile_fwk_calculator.so"
# PyPTO's interpreter reads uint8 as int8, and a card does not.
_SIGNED_BYTES = re.compile(rb"(case DT_UINT8:\s*return torch::k)Int8")


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(CACHE_VARIABLE) or base / "torch_pypto").absolute()


def library() -> Path:
    """Where the build for this torch, PyPTO and processor is kept."""
    versions = torch.__version__, torch.version.git_version, package.version()
    key = f"{versions} {platform.machine()} {_SIGNED_BYTES.pattern!r}"
    return cache_folder() / f"calculator-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"


def missing_tools() -> list[str]:
    return [tool for tool in TOOLS if shutil.which(tool) is None]


def build() -> Path:
    """Builds the library unless it is there. That takes about a minute."""
    target = library()
    if target.exists():
        return target
    if missing := missing_tools():
        raise RuntimeError(f"building PyPTO's interpreter needs {' and '.join(missing)} on PATH")
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                _run_cmake(folder)
                Path(folder, _LIBRARY).replace(target)
    return target


def _mended_source(folder: Path) -> Path:
    """A copy, beside links to the libraries that it is linked with."""
    source = next(package.file("lib").rglob("calculator/CMakeLists.txt")).parent
    copy = shutil.copytree(source, folder / source.name, copy_function=shutil.copyfile)
    for each in source.parent.glob("*.so"):
        (folder / each.name).symlink_to(each)
    for file in copy.rglob("calc_torch.cpp"):
        file.write_bytes(_SIGNED_BYTES.sub(rb"\1UInt8", file.read_bytes()))
    return copy


def _run_cmake(folder: str) -> None:
    source = _mended_source(Path(folder, "source"))
    configure = [
        *("-S", str(source), "-B", folder, "-DCMAKE_BUILD_TYPE=Release"),
        f"-DPY3_MOD_TORCH_VERSION={torch.__version__}",
        f"-DPY3_MOD_TORCH_ROOT_PATH={Path(torch.__file__).parent}",
        f"-DPY3_MOD_TORCH_C_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
    ]
    for arguments in (configure, ["--build", folder, "--parallel", "2"]):
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"PyPTO's interpreter did not build:\n{done.stderr[-2000:]}")


def load(path: Path) -> None:
    ctypes.CDLL(str(path), mode=ctypes.RTLD_GLOBAL)
