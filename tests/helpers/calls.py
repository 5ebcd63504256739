"""Calls an op on made-up inputs, and holds the result to the reference."""

import pytest
import torch

from torch_pypto import _host
from torch_pypto._executors.triton import machine
from torch_pypto._ops.families import gqa
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.deepseek import DeepseekSample, DeepseekWidths
from torch_pypto._ops.selection import margins
from torch_pypto._ops.tolerance import error, in_rows, least_margin, tolerance
from torch_pypto._runtime import dispatch, events

UNSPLIT = {each.name: each for each in gqa.CONTRACTS if not each.name.endswith("_block")}
INSTRUCTION_SETS = [found.name for found in _host.instruction_sets()]
TRITON_DEVICE = machine.default_device()
# The same tests run in Triton's interpreter and on a card.
ON_TRITON = [pytest.mark.triton, pytest.mark.cuda]
# What runs ops, with its marks. `cpu` is there as each of its instruction sets.
EXECUTORS = dict.fromkeys(INSTRUCTION_SETS, ()) | {
    "reference": (),
    "sim": [pytest.mark.slow],
    "ascend": [pytest.mark.npu],
    "ascend-cann": [pytest.mark.npu],
    "triton": ON_TRITON,
}
# Parametrises the `executor` fixture of tests/ops by those that have kernels of their own.
on_kernels = pytest.mark.parametrize(
    "executor",
    [pytest.param(n, marks=EXECUTORS[n]) for n in (*INSTRUCTION_SETS, "sim", "ascend", "triton")],
    indirect=True,
)


def use_instruction_set(monkeypatch, name):
    monkeypatch.setenv("TORCH_PYPTO_CPU", name)
    for op in dispatch.OPS.values():
        monkeypatch.setattr(op, "plans", {})


def sample(widths=(), **values):
    return DeepseekSample(DeepseekWidths(**dict(widths)), **values)


def changed(call, **values):
    return Operands(**vars(call) | values)


def placed(call, executor):
    """On the device whose tensors the executor takes."""
    device = {"ascend": "npu", "ascend-cann": "npu", "triton": TRITON_DEVICE}.get(executor, "cpu")
    return changed(call, **{name: t.to(device) for name, t in call.tensors().items()})


def launch(contract, call, executor="cpu"):
    with events.record() as record:
        out = contract.op(*contract.positional(call | Operands(executor=executor)))
    assert record.launches == [(contract.name, executor)]
    return out


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def assert_index_refused(contract, call, message, executor):
    before = {name: bits(tensor).clone() for name, tensor in call.tensors().items()}
    with pytest.raises(IndexError, match=message):
        launch(contract, call, executor)
    assert all(torch.equal(bits(t), before[name]) for name, t in call.tensors().items())


def assert_conforms(contract, make, executor):
    """`make()` gives the same call each time.

    Leaves out the tokens at a near tie, which must be few. Rows not written keep their bits.
    """
    actual, expected = placed(make(), executor), make()
    caches = [name for name in contract.written if name in expected.tensors()]
    before = {name: in_rows(name, getattr(expected, name)).clone() for name in caches}
    out = launch(contract, actual, executor).cpu()
    with margins(len(out)) as margin:
        wanted = contract.reference(expected)
    settled, cutting = margin > least_margin(contract, expected), margin.isfinite()
    assert 2 * (settled & cutting).sum() >= cutting.sum()
    assert (out.shape, out.dtype) == (wanted.shape, wanted.dtype)
    assert not wanted.isnan().any()
    assert error(out[settled], wanted[settled]) <= tolerance(contract, expected)
    for name, old in before.items():
        got, want = (
            in_rows(name, getattr(c, name)).cpu().flatten(0, 1) for c in (actual, expected)
        )
        written = (bits(want) != bits(old.flatten(0, 1))).flatten(1).any(1)
        assert written.any()
        assert error(got[written], want[written]) <= tolerance(contract, expected)
        assert torch.equal(bits(got[~written]), bits(want[~written]))
