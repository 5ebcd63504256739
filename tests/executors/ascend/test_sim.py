"""`sim` keeps PyPTO's files, chatter and failures to itself."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from tests.helpers.calls import launch
from torch_pypto._executors.ascend import lowering
from torch_pypto._executors.ascend.pypto import calculator, package
from torch_pypto._executors.ascend.pypto.worker import PyptoError, Worker
from torch_pypto._ops.families.gqa import LM_HEAD
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._ops.weights import INT8

SCRIPT = """
from torch_pypto._ops.families.gqa import LM_HEAD
from torch_pypto._ops.samples.gqa import Sample
import torch_pypto
call = Sample().operands(LM_HEAD)
call.executor = "sim"
out = LM_HEAD.op(*LM_HEAD.positional(call))
assert out.isfinite().all()
"""


@pytest.mark.slow
def test_leaves_no_files_and_prints_nothing(tmp_path):
    built = calculator.build().stat().st_mtime_ns
    folders = {"TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
    environment = os.environ | folders | {"TORCH_PYPTO_CACHE": str(calculator.cache_folder())}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert list(tmp_path.iterdir()) == []
    assert calculator.library().stat().st_mtime_ns == built


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error():
    with Worker() as worker, pytest.raises(PyptoError, match="ended with status 3"):
        worker.call(os._exit, 3)
    assert not worker.folder.exists()


def test_an_op_without_a_kernel_is_declined(monkeypatch):
    monkeypatch.delitem(lowering._FAMILIES, "gqa")
    with pytest.raises(ValueError, match="cannot run lm_head: there is no PyPTO kernel"):
        launch(LM_HEAD, Sample(contexts=(1,) * 7).operands(LM_HEAD), "sim")


def test_a_format_without_a_product_is_declined(monkeypatch):
    monkeypatch.setattr(INT8, "name", "int3")
    call = Sample(contexts=(1,) * 7, int8=("head",)).operands(LM_HEAD)
    assert lowering.declines(LM_HEAD, call).startswith("head_weight is int3")


def test_a_call_is_lowered_without_importing_pypto():
    script = "import sys, torch_pypto._executors.ascend.lowering; sys.exit('pypto' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_other_pypto_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(
        metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path / "x")
    )
    assert "another project of that name" in package.problem.__wrapped__()


def test_missing_build_tools_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PYPTO_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match="needs cmake and make"):
        calculator.build()
    assert list(tmp_path.iterdir()) == []
