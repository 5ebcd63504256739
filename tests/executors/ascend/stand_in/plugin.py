"""The pytest plugin under which cases/ runs."""

import ctypes
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from torch_pypto._runtime import dispatch

from . import attention, device, kernels, operators

# The current card stays the first, so that whatever forgets to switch goes wrong.
CARD = torch.device("npu", 1)
_PR_SET_TIMERSLACK = 29


def pytest_configure(config):
    config.addinivalue_line("markers", "uncompiled: a launch computes without compiling its kernel")
    if config.getoption("numprocesses"):  # its workers would inherit the variable below
        return
    # Threads inherit this. One of torch_npu's sleeps a nanosecond at a time, and would busy a core.
    ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1_000_000))
    torch.npu.init()
    # Set any earlier, it would make torch_npu look for more of CANN.
    home = Path(os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0]).parent
    os.environ["ASCEND_HOME_PATH"] = str(home)
    os.environ["PATH"] = f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}"
    for part in (operators, attention, kernels):
        part.install()


@pytest.fixture(autouse=True)
def _idle_card(request):
    kernels.compiles = not request.node.get_closest_marker("uncompiled")
    for log in (kernels.launches, attention.calls, operators.calls, device.failures):
        log.clear()
    for op in dispatch.OPS.values():
        op.plans.clear()
    yield
    for card in range(torch.npu.device_count()):
        torch.npu.synchronize(card)
    device.raise_failure()


@pytest.fixture
def chip():
    def become(name, cube_cores=24):
        device.runtime.stand_in_set_chip(name.encode(), cube_cores)

    yield become
    become("Ascend910B2")


@contextmanager
def no_waiting():
    """The host does not wait for the card, as it must to read a value."""
    before = device.runtime.stand_in_waits()
    yield
    assert device.runtime.stand_in_waits() == before
