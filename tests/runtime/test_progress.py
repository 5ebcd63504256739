import os
import pty
import subprocess
import sys

import torch_pypto._runtime.progress

WORK = """
import runpy, sys
with runpy.run_path(sys.argv[1])["elapsed"]("Compiling {it}"):
    pass
"""
COMMAND = [sys.executable, "-c", WORK, torch_pypto._runtime.progress.__file__]


def test_a_terminal_sees_what_is_going_on():
    screen, terminal = pty.openpty()
    subprocess.run(COMMAND, stderr=terminal, check=True)
    shown = os.read(screen, 1000)
    os.close(screen), os.close(terminal)
    assert shown.startswith(b"\rCompiling {it}: 0 s") and shown.endswith(b"\n")


def test_a_pipe_sees_nothing():
    done = subprocess.run(COMMAND, capture_output=True, check=True)
    assert not done.stdout + done.stderr
