"""In CI, a test that would skip for want of a dependency fails."""

import sys
from pathlib import Path

import pytest
import torch

from tests import conftest
from tests.executors.ascend.stand_in.build import environment
from tests.helpers.skips import VARIABLE
from torch_pypto._executors.triton import machine

TESTS = """
import pytest
from tests.helpers.skips import NotHere

@pytest.mark.skipif(True, reason="needs PyPTO")
@pytest.mark.compat
def test_marked(): ...

def test_imports(): pytest.importorskip("a_missing_dependency")

def test_another_step(): raise NotHere("run `make triton`")

@pytest.mark.npu
def test_npu(): ...

@pytest.mark.cuda
def test_cuda(): ...

@pytest.mark.triton
def test_triton(): ...
"""
EVERY = {"marked", "imports", "another_step", "npu", "cuda", "triton", "module.py"}


class Outcomes(dict):
    def pytest_collectreport(self, report):
        if not report.passed:
            self[report.nodeid.rpartition("test_")[2]] = report.outcome

    pytest_runtest_logreport = pytest_collectreport


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Which of the tests above fail, and which skip, with no card and no Triton."""
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = compat\n npu\n cuda\n triton")
    monkeypatch.delattr(torch, "npu", raising=False)
    monkeypatch.setattr(conftest, "TRITON_DEVICE", torch.device("cpu"))
    monkeypatch.setattr(machine, "_backends", lambda: None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv(VARIABLE, "1")

    def run(*options):
        options += "--import-mode=importlib", "--continue-on-collection-errors", str(tmp_path)
        status = pytest.main(list(options), [conftest, outcomes := Outcomes()])
        del sys.modules["test_some"]
        sys.modules.pop("test_module", None)
        failed = {name for name, outcome in outcomes.items() if outcome == "failed"}
        assert (status == pytest.ExitCode.TESTS_FAILED) == bool(failed)
        return failed, set(outcomes) - failed

    return run


def test_outside_ci_anything_may_skip(run, monkeypatch):
    monkeypatch.delenv(VARIABLE)
    assert run() == (set(), EVERY)


def test_only_hardware_and_other_steps_may_skip(run):
    assert run() == ({"marked", "imports", "module.py"}, {"another_step", "npu", "cuda", "triton"})


def test_the_step_that_interprets_needs_triton(run, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "triton" in run("-m", "triton")[0]


def test_older_versions_may_lack_what_a_test_needs(run):
    assert run("-m", "compat")[1] == {"marked"}


def test_ci_switches_it_on_and_the_stand_in_inherits_it(tmp_path, monkeypatch):
    assert f"\nexport {VARIABLE}=1\n" in (Path(__file__).parents[1] / ".ci/run").read_text()
    monkeypatch.setenv(VARIABLE, "1")
    assert environment(tmp_path, tmp_path)[VARIABLE] == "1"
