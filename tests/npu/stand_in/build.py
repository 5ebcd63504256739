"""Builds the libraries that torch_npu's wheel expects of CANN."""

import re
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent
_LINKED = ("hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph")


def _run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(torch_npu, folder):
    """`torch_npu` is the package's folder. Put `folder` on LD_LIBRARY_PATH."""
    binaries = [*torch_npu.glob("lib/*.so"), *torch_npu.glob("_C*.so")]
    needed = re.findall(r" U ((?:acl|Hccl|Msprof|rt[A-Z])\w+)", _run("nm", "-Du", *binaries))
    # The loader wants each of these to exist. One that runtime.cpp lacks says so, and fails.
    lacking = folder / "lacking.cpp"
    lacking.write_text(
        "#include <cstdio>\n"
        + "".join(
            f'extern "C" __attribute__((weak)) int {name}() '
            f'{{ std::fputs("the stand-in lacks {name}\\n", stderr); return 500000; }}\n'
            for name in sorted(set(needed))
        )
    )
    link = ("c++", "-std=c++17", "-shared", "-fPIC", "-o")
    _run(*link, folder / "libascendcl.so", _HERE / "runtime.cpp", lacking)
    runtime = (f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl")
    for name in _LINKED:
        _run(*link, folder / f"lib{name}.so", *runtime)
    queue = (_HERE / "queue.cpp", torch_npu / "lib/libtorch_npu.so")
    _run(*link, folder / "libstand_in.so", *runtime, *queue)
    # What PyPTO would compile a kernel with is only looked for.
    (folder / "include/pto").mkdir(parents=True, exist_ok=True)
    (folder / "bisheng").touch(0o755)
