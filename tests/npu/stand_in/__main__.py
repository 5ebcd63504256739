"""Runs pytest on the stand-in: python -m tests.npu.stand_in FOLDER_OF_TORCH_NPU [ARGUMENT ...]"""

import subprocess
import sys
import tempfile
from pathlib import Path

from .build import build, environment

torch_npu = Path(sys.argv[1], "torch_npu").absolute()
with tempfile.TemporaryDirectory() as folder:
    build(torch_npu, Path(folder))
    command = [sys.executable, "-m", "pytest", "-p", "tests.npu.stand_in.plugin", *sys.argv[2:]]
    sys.exit(subprocess.call(command, env=environment(torch_npu, Path(folder))))
