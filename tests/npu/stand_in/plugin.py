"""The pytest plugin under which cases/ runs."""

import os
from contextlib import contextmanager

import pytest
import torch

from torch_pypto import _ops

from . import attention, device, kernels, operators

# The current card stays the first, so that whatever forgets to switch goes wrong.
CARD = torch.device("npu", 1)


def pytest_configure():
    torch.npu.init()
    for part in (operators, attention, kernels):
        part.install()
    # Set any earlier, it would make PyPTO and torch_npu look for CANN's libraries.
    os.environ["ASCEND_HOME_PATH"] = folder = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)[0]
    os.environ["PATH"] += os.pathsep + folder


@pytest.fixture(autouse=True)
def _idle_card():
    for log in (kernels.launches, attention.calls, operators.calls, device.failures):
        log.clear()
    for op in _ops.OPS.values():
        op.plans.clear()
    yield
    for card in range(torch.npu.device_count()):
        torch.npu.synchronize(card)
    if device.failures:
        raise device.failures[0]


@contextmanager
def no_waiting():
    """The host does not wait for the card, as it must to read a value."""
    before = device.runtime.stand_in_waits()
    yield
    assert device.runtime.stand_in_waits() == before
