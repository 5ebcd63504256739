"""Builds what torch_npu's wheel and PyPTO's expect of CANN."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

from torch_pypto._executors.ascend.pypto import package

from . import compiler

_HERE = Path(__file__).parent
_LINKED = (
    *("hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph"),
    *("runtime", "profapi", "hcomm", "unified_dlog"),
)
# As Huawei's compilers and linker. The kernel's binary says where it lies, beside its sources.
_PROGRAM = """#!/bin/sh
for word; do
    case $last in -o | --dump-section) printf %s "$word" > "${word#.pypto=}" ;; esac
    last=$word
done
"""


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _lacking(binaries):
    """The loader wants each of these to exist. One that the stand-in lacks says so, and fails."""
    needed = re.findall(r" U ((?:acl|Hccl|Hcom|Msprof|rt[A-Z])\w+)", _run("nm", "-Du", *binaries))
    return "#include <cstdio>\n" + "".join(
        f'extern "C" __attribute__((weak)) int {name}() '
        f'{{ std::fputs("the stand-in lacks {name}\\n", stderr); return 500000; }}\n'
        for name in sorted(set(needed))
    )


def _precompile_for_control_flow(home):
    """PyPTO compiles a small file for each loop, and most of that time goes to these headers."""
    header, real = home / "include/control_flow.h", shutil.which("g++")
    header.write_text("#include <atomic>\n#include <vector>\n")
    flags = ("-mno-sse2", "-mno-sse") if platform.machine() == "x86_64" else ()
    _run(real, "-fPIC", "-fno-stack-protector", "-O2", *flags, "-xc++-header", header)
    (program := home / "bin/g++").write_text(f'#!/bin/sh\nexec {real} -include {header} "$@"\n')
    program.chmod(0o755)


def build(torch_npu, home):
    """`torch_npu` is the package's folder."""
    libraries, programs = home / "lib64", home / "bin"
    for folder in (libraries, programs, home / "include/pto"):
        folder.mkdir(parents=True)
    binaries = [*torch_npu.glob("lib/*.so"), *torch_npu.glob("_C*.so")]
    (home / "lacking.cpp").write_text(_lacking([*binaries, *package.file("lib").glob("*.so")]))
    link = ("c++", "-std=c++20", "-shared", "-fPIC", "-o")
    sources = [_HERE / "runtime.cpp", *_HERE.glob("ai_core/*.cpp"), *_HERE.glob("launcher/*.cpp")]
    flags = "-O2", "-march=native", "-fno-strict-aliasing", f"-I{package.file('lib/include')}"
    _run(*link, libraries / "libascendcl.so", *flags, *sources, home / "lacking.cpp")
    runtime = (f"-L{libraries}", "-Wl,--no-as-needed", "-lascendcl")
    for name in _LINKED:
        _run(*link, libraries / f"lib{name}.so", *runtime)
    queue = (_HERE / "queue.cpp", torch_npu / "lib/libtorch_npu.so")
    _run(*link, libraries / "libstand_in.so", *runtime, *queue)
    (libraries / "libc_sec.so").symlink_to(package.file("lib/libc_sec.so"))
    # PyPTO only keeps what the AI CPU's compiler makes, since the host's build of that runs here.
    cross = home / "toolkit/toolchain/hcc/bin/aarch64-target-linux-gnu-"
    cross.parent.mkdir(parents=True)
    for path in (programs / "bisheng", programs / "ld.lld", f"{cross}g++", f"{cross}objcopy"):
        Path(path).write_text(_PROGRAM)
        Path(path).chmod(0o755)
    compiler.precompile(home)
    _precompile_for_control_flow(home)


def environment(torch_npu, home):
    """For a process that runs on what `build` made."""

    def before(variable, folder):
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))

    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "ASCEND_"))}
    return kept | {
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", home / "lib64"),
        "PYTHONPATH": before("PYTHONPATH", torch_npu.parent),
        "OMP_NUM_THREADS": "1",
    }
