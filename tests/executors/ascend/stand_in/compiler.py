"""Builds the AI Core source that PyPTO has emitted for a kernel as a library for the host.

The source calls the wheel's own tile ops, and those the instructions in ai_core/.
"""

import re
import shutil
import subprocess
from pathlib import Path

from torch_pypto._executors.ascend.pypto import package

_HERE = Path(__file__).parent
# The wheel's other headers need more of Huawei's compiler, so a tile op of theirs does not compile.
_TILE_OPS = """unary binary binary_scalar pair_binary cast reduce sort mte compare gather scatter
    expand extract where vector_dup range index_outcast"""
_CUBE = "cube/cube_pto.h"

_STACK = 32 << 10
_MOST_LINES = 2200

_CALL = re.compile(r"^(T\w+)(<.*?>)?\((\w+Tensor_\d+, .*)\);$", re.M)
# A gather's indices, and their corner, among its tensors and its coordinates.
_INDICES = {"TGatherInL1": 2, "TgatherInUB": 1}


def _as_cpp(text):
    return re.sub(r"\[(host, *)?aicore\]", " ", text)


def _flags(home):
    include = home / "pypto"
    folders = ("tilefwk", "tileop", "tileop/arch32", "")
    paths = (home / "include", _HERE / "ai_core", *(include / name for name in folders))
    return "-std=c++17", "-fPIC", "-w", *(f"-I{path}" for path in paths)


def _compile(*arguments):
    done = subprocess.run(["c++", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise RuntimeError("\n".join(["the emitted source does not compile", *errors[:10]]))


def precompile(home):
    """Each kernel includes the cube's tile ops itself, from wherever its own source finds them."""
    for header in shutil.copytree(package.file("lib/include"), home / "pypto").rglob("*.h"):
        header.write_text(_as_cpp(header.read_text()))
    folder = home / "pypto/tileop"
    wanted = [f"vector/{name}.h" for name in _TILE_OPS.split()]
    lines = [f'#include "{name}"' for name in ("utils/layout.h", *wanted)]
    for name in re.findall(r'#include "(.*)"', (folder / "TileOpImpl.h").read_text()):
        paths = [path for path in (folder / name, folder / "arch32" / name) if path.exists()]
        if paths and name not in (*wanted, _CUBE, "utils/layout.h"):
            lines.append("#define " + re.search(r"#ifndef (\w+)", paths[0].read_text())[1])
    (home / "include/tile_ops.h").write_text("\n".join([*lines, ""]))
    (home / "include/precompiled.h").write_text('#include "leaf.h"\n')
    _compile(*_flags(home), "-xc++-header", home / "include/precompiled.h")


def _naming_tensors(call):
    """Tells the stand-in on whose behalf a tile op touches global memory."""
    op, _, arguments = call.groups()
    tensors, before = re.findall(r"gmTensor_\d+", arguments), ""
    if not tensors:
        return call[0]
    if op in _INDICES:
        corner = re.findall(r"Coord\dDim\(.*?\)(?=, Coord|$)", arguments)[1]
        tile = arguments.partition(",")[0]
        before = f"core::reads_indices({tile}, {tensors[_INDICES[op]]}, {corner}); "
    return f"{before}core::name_tensor(core::span_of({tensors[0]})); {call[0]}"


def leaves(folder):
    """The source of each leaf of a kernel, by its function's name."""
    texts = (path.read_text() for path in sorted(folder.glob("TENSOR_*.cpp")))
    return {re.search(r"\[aicore\] void (\w+)\(", text)[1]: text for text in texts}


def check_sizes(folder):
    """A leaf's variables fit half of the AI Core's stack, even if none is optimised away."""
    for name, text in leaves(folder).items():
        tensors = re.findall(r"^(GM)?\w*TileTensor\w+Dim(\d)_\d+ \w+\(", text, re.M)
        words = sum(1 + int(axes) * (2 if has_strides else 1) for has_strides, axes in tensors)
        words += len(re.findall(r"^(?!using )\w.* = ", text, re.M))
        lines = text.count("\n")
        if 8 * words > _STACK // 2 or lines > _MOST_LINES:
            raise RuntimeError(f"{name} has {lines} lines, and {8 * words} bytes of variables")


def build(home, folder):
    """`folder` holds a kernel's emitted source. Returns the library, which is built there."""
    parts = [_CALL.sub(_naming_tensors, text) for text in leaves(folder).values()]
    calls, names = [], []
    for kind, cube in (("aiv", "false"), ("aic", "true")):
        for path in folder.glob(f"sub_func_{kind}_call_*.h"):
            parts.append(f"namespace {kind} {{\n{(text := path.read_text())}\n}}")
            calls.append(
                f"if (cube == {cube}) {kind}::CallSubFuncTask(leaf, task, stack, nullptr);"
            )
            cases = re.findall(r"case (\d+): \{\s*TENSOR_(\w+)_\d+\(", text)
            names += [f'case {number}: return "{name}";' for number, name in cases]
    parts += [
        'extern "C" void run_leaf(bool cube, uint64_t leaf, CoreFuncParam* task, int64_t stack) {',
        *calls,
        '}\nextern "C" const char* leaf_name(uint64_t leaf) { switch (leaf) {',
        *names,
        '} return "no leaf"; }',
    ]
    source, library = folder / "on_host.cpp", folder / "on_host.so"
    source.write_text(_as_cpp("\n".join(parts)))
    options = "-include", "precompiled.h", "-shared", "-pipe", "-fvisibility-inlines-hidden"
    _compile(*_flags(home), *options, source, "-o", library, f"-L{home / 'lib64'}", "-lascendcl")
    return library
