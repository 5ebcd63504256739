"""Most Ascend hosts are Arm: the kernels give there what they give here."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from torch_pypto._ops.tolerance import TOLERANCE, error

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
SOURCES = [HERE / "one_layer.cpp", CSRC / "threads/scratch.cpp", CSRC / "isa/portable.cpp"]
FLAGS = ["-std=c++17", "-O1", "-fopenmp", "-static", "-w", f"-I{CSRC}"]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
# Kunpeng 916 has the first of these cores. Like the second, Kunpeng 920 has dot products.
KERNELS = {"cortex-a72": "portable", "neoverse-n1": "neon_dot"}


def results(*command):
    name, *lines = subprocess.check_output(command, text=True).splitlines()
    return name, [torch.tensor(list(map(float, line.split()))) for line in lines]


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="needs Arm tools")
def test_a_layer_and_each_format_under_emulation(tmp_path):
    dot, arm, own = (tmp_path / name for name in ("dot.o", "arm", "own"))
    with_dot = "-march=armv8.2-a+dotprod", "-c", CSRC / "isa/neon_dot.cpp"
    subprocess.run([COMPILER, *FLAGS, *with_dot, "-o", dot], check=True)
    subprocess.run([COMPILER, *FLAGS, *SOURCES, dot, "-o", arm], check=True)
    subprocess.run(["g++", *FLAGS, "-O0", *SOURCES, "-o", own], check=True)
    _, here = results(own)
    dtypes = torch.float32, torch.bfloat16, torch.float16, *[torch.float32] * 36
    for core, kernels in KERNELS.items():
        chosen, there = results(EMULATOR, "-cpu", core, arm)
        assert chosen == kernels
        for dtype, actual, expected in zip(dtypes, there, here, strict=True):
            assert expected.std() > 1
            assert error(actual, expected) <= TOLERANCE[dtype]
