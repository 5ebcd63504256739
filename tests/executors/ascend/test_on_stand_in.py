"""Runs tests on the real torch_npu, in a process of its own: without CANN it breaks torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.executors.ascend.stand_in.build import build, environment

VARIABLE = "TORCH_PYPTO_TEST_TORCH_NPU"
ROOT = Path(__file__).parents[3]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"{VARIABLE} names no folder"),
]


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("tmp")


@pytest.fixture(scope="module")
def python(tmp_path_factory, temporary):
    torch_npu = Path(os.environ[VARIABLE], "torch_npu").absolute()
    build(torch_npu, home := tmp_path_factory.mktemp("cann"))
    variables = environment(torch_npu, home) | {"TMPDIR": str(temporary)}
    settings = {"cwd": ROOT, "env": variables, "capture_output": True, "text": True}
    return lambda *args: subprocess.run([sys.executable, *args], timeout=1500, **settings)


def _files(pattern):
    return sorted(ROOT.glob(f"tests/executors/ascend/{pattern}.py"))


@pytest.mark.parametrize(
    "selection",
    [
        pytest.param(_files("cases/*"), id="cases"),
        pytest.param([*_files("emitted/ops"), *_files("emitted/adapters")], id="ops as emitted"),
        pytest.param(
            [*_files("emitted/models"), *_files("emitted/faults")], id="models as emitted"
        ),
    ],
)
def test_the_launch_path(python, selection, temporary):
    """`make emitted` runs the rest."""
    options = "-q", "-p", "tests.executors.ascend.stand_in.plugin", "-m", "not thorough"
    done = python("-m", "pytest", *options, *selection)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
    assert not list(temporary.glob("torch_pypto-*"))


def test_what_the_stand_in_lacks_fails(python):
    # In its task queue, torch_npu takes minutes to word this error.
    no_queue = "import os; os.environ['TASK_QUEUE_ENABLE'] = '0'"
    done = python("-c", f"{no_queue}; import torch; print((torch.ones(2).npu() + 1).cpu())")
    assert done.returncode != 0 and "tensor(" not in done.stdout
    assert "the stand-in lacks" in done.stderr
