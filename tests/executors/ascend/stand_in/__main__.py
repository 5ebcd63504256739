"""Runs pytest on the stand-in. The arguments are the folder of torch_npu, and then pytest's."""

import subprocess
import sys
import tempfile
from pathlib import Path

from .build import build, environment

torch_npu = Path(sys.argv[1], "torch_npu").absolute()
with tempfile.TemporaryDirectory() as folder:
    build(torch_npu, Path(folder))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.executors.ascend.stand_in.plugin",
        *sys.argv[2:],
    ]
    sys.exit(subprocess.call(command, env=environment(torch_npu, Path(folder))))
