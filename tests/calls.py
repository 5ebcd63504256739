"""Calls an op on made-up inputs, and holds the result to the reference."""

import pytest
import torch

from torch_pypto import _host
from torch_pypto._executors.triton import machine
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.tolerance import error, tolerance
from torch_pypto._runtime import dispatch, events

INSTRUCTION_SETS = [found.name for found in _host.instruction_sets()]
TRITON_DEVICE = machine.default_device()
# The same tests run in Triton's interpreter and on a card.
ON_TRITON = [pytest.mark.triton, pytest.mark.cuda]


def use_instruction_set(monkeypatch, name):
    monkeypatch.setenv("TORCH_PYPTO_CPU", name)
    for op in dispatch.OPS.values():
        monkeypatch.setattr(op, "plans", {})


def changed(call, **values):
    return Operands(**vars(call) | values)


def placed(call, executor):
    """On the device whose tensors the executor takes."""
    device = {"ascend": "npu", "triton": TRITON_DEVICE}.get(executor, "cpu")
    return changed(call, **{name: t.to(device) for name, t in call.tensors().items()})


def launch(contract, call, executor="cpu"):
    with events.record() as record:
        out = contract.op(*contract.positional(vars(call) | {"executor": executor}))
    assert record.launches == [(contract.name, executor)]
    return out


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def assert_conforms(contract, make, executor):
    """`make()` gives the same call each time. Cache rows that it does not name keep their bits."""
    actual, expected = placed(make(), executor), make()
    out, wanted = launch(contract, actual, executor), contract.reference(expected)
    limit = tolerance(expected)
    assert (out.shape, out.dtype) == (wanted.shape, wanted.dtype)
    assert not wanted.isnan().any()
    assert error(out, wanted) <= limit
    for name in contract.written:
        got, want = (getattr(call, name).cpu().flatten(0, 1) for call in (actual, expected))
        written = torch.isin(torch.arange(len(want)), expected.slots)
        assert error(got[written], want[written]) <= limit
        assert torch.equal(bits(got[~written]), bits(want[~written]))
