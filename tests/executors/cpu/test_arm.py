"""Most Ascend hosts are Arm: the portable kernels give there what they give here."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from torch_pypto._ops.tolerance import TOLERANCE, error

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
SOURCES = [HERE / "one_layer.cpp", CSRC / "threads/scratch.cpp"]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"


def results(program, compiler, *runner):
    flags = ["-std=c++17", "-O1", "-fopenmp", "-static", "-w", f"-I{CSRC}"]
    subprocess.run([compiler, *flags, *SOURCES, "-o", program], check=True)
    printed = subprocess.check_output([*runner, program], text=True)
    return [torch.tensor(list(map(float, line.split()))) for line in printed.splitlines()]


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, (COMPILER, EMULATOR))), reason="needs Arm tools")
def test_a_layer_and_each_format_under_emulation(tmp_path):
    there, here = results(tmp_path / "arm", COMPILER, EMULATOR), results(tmp_path / "own", "g++")
    dtypes = torch.float32, torch.bfloat16, torch.float16, *[torch.float32] * 10
    for dtype, actual, expected in zip(dtypes, there, here, strict=True):
        assert expected.std() > 1
        assert error(actual, expected) <= TOLERANCE[dtype]
