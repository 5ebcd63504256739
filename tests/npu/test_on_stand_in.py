"""Runs cases/ on the real torch_npu, in a process of its own: without CANN it breaks torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.npu.stand_in.build import build

VARIABLE = "TORCH_PYPTO_TEST_TORCH_NPU"
ROOT = Path(__file__).parents[2]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"{VARIABLE} names no folder"),
]


def _before(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("tmp")


@pytest.fixture(scope="module")
def python(tmp_path_factory, temporary):
    wheel, folder = Path(os.environ[VARIABLE]).absolute(), tmp_path_factory.mktemp("cann")
    build(wheel / "torch_npu", folder)
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "ASCEND_"))}
    environment |= {
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": _before("PYTHONPATH", wheel),
        "OMP_NUM_THREADS": "1",
        "TMPDIR": str(temporary),
    }
    settings = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    return lambda *args: subprocess.run([sys.executable, *args], timeout=900, **settings)


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(sorted(ROOT.glob("tests/npu/cases/*.py")), id="cases"),
        pytest.param(["-m", "npu", "tests/npu", "tests/ops"], id="the tests for a card"),
    ],
)
def test_the_launch_path(python, selection, temporary):
    done = python("-m", "pytest", "-q", "-p", "tests.npu.stand_in.plugin", *selection)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
    assert not list(temporary.glob("torch_pypto-*"))


def test_what_the_stand_in_lacks_fails(python):
    # In its task queue, torch_npu takes minutes to word this error.
    no_queue = "import os; os.environ['TASK_QUEUE_ENABLE'] = '0'"
    done = python("-c", f"{no_queue}; import torch; print((torch.ones(2).npu() + 1).cpu())")
    assert done.returncode != 0 and "tensor(" not in done.stdout
    assert "the stand-in lacks" in done.stderr
