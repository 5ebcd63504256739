import gc
import os

import pytest
import torch

from tests.helpers.calls import TRITON_DEVICE
from tests.helpers.skips import VARIABLE, NotHere
from torch_pypto._executors.triton import machine
from torch_pypto._runtime import events


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # tests of threading ask for more


def pytest_collection_finish():
    gc.freeze()  # walking torch's and transformers' modules took a tenth of the time


def pytest_runtest_setup(item):
    if item.get_closest_marker("npu") and not (hasattr(torch, "npu") and torch.npu.is_available()):
        raise NotHere("needs an Ascend card")
    if item.get_closest_marker("triton"):
        if problem := machine.problem(TRITON_DEVICE):
            skip = pytest.skip.Exception if machine.is_interpreting() else NotHere
            raise skip(f"needs Triton on a card, or its interpreter: {problem}")
    elif item.get_closest_marker("cuda") and TRITON_DEVICE.type != "cuda":
        raise NotHere("needs a GPU")


def _fail_a_skip(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get(VARIABLE):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} ({VARIABLE} is set)"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # What `make compat` skips on an older version, `make test` runs on the pinned one.
    is_older = item.config.getoption("markexpr") == "compat"
    is_allowed = is_older or (call.excinfo and call.excinfo.errisinstance(NotHere))
    return report if is_allowed else _fail_a_skip(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_a_skip((yield))


@pytest.fixture(autouse=True)
def _inference():
    """No test sees another's compiled graphs, and one that wants gradients says so."""
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def ran():
    """What is launched and refused during the test."""
    with events.record() as record:
        yield record


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
