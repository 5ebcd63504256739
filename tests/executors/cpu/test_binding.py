"""What the native code does with the ops, arguments and formats that Python declares."""

from dataclasses import replace

import pytest
import torch

from tests.helpers.calls import changed, launch, sample
from torch_pypto import _host
from torch_pypto._executors import cpu
from torch_pypto._ops.families import gqa, mla
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._runtime import native


def launcher(contract, call, formats, adapted=()):
    op, args = native.reader(contract), contract.positional(call)
    return _host.Launcher(op, args, formats, cpu.instruction_set(), None, adapted)


def test_an_unknown_op_is_named():
    with pytest.raises(NotImplementedError, match="lm_tail: the host kernels do not know this op"):
        native.reader(replace(gqa.LM_HEAD, name="lm_tail"))


@pytest.mark.parametrize("name", ["mask", "q_weight", "window"])
def test_an_argument_that_no_stage_reads_is_named_even_if_it_is_not_given(name):
    wider = replace(gqa.LM_HEAD, optional=f"{gqa.LM_HEAD.optional} {name}")
    with pytest.raises(NotImplementedError, match=f"do not know the argument {name}$"):
        launcher(wider, Sample().operands(gqa.LM_HEAD), {"head": "float"})


@pytest.mark.parametrize(
    ("formats", "message"), [({}, "the format of head"), ({"head": "e9"}, "head in the format e9")]
)
def test_a_format_is_never_guessed(formats, message):
    with pytest.raises(NotImplementedError, match=message):
        launcher(gqa.LM_HEAD, Sample().operands(gqa.LM_HEAD), formats)


def test_a_weight_that_is_read_as_floats_takes_no_other_format():
    call = sample().operands(mla.LATENT_ATTENTION)
    with pytest.raises(NotImplementedError, match="kv_up in the format int8"):
        launcher(mla.LATENT_ATTENTION, call, {"kv_up": "int8"})


def test_an_adapter_that_no_stage_reads_is_named():
    with pytest.raises(NotImplementedError, match=r"do not know an adapter on q$"):
        launcher(gqa.LM_HEAD, Sample().operands(gqa.LM_HEAD), {"head": "float"}, [("q", 2.0)])


def test_a_format_without_a_product_is_declined(monkeypatch):
    call = Sample().operands(gqa.INT8_LINEAR)
    assert cpu.declines(gqa.INT8_LINEAR, call) is None
    monkeypatch.setattr(_host, "FORMATS", ["float"])
    assert cpu.declines(gqa.INT8_LINEAR, call) == "it has no product for linear's format, int8"


@pytest.mark.parametrize("contract", [gqa.DECODE_LAYER, mla.MLA_BLOCK], ids=lambda c: c.name)
def test_a_later_call_reads_none_of_the_first_ones_tensors(contract):
    first = (Sample() if contract is gqa.DECODE_LAYER else sample()).operands(contract)
    later = changed(first, **{name: t.clone() for name, t in first.tensors().items()})
    expected = launch(contract, first)
    for tensor in first.tensors().values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    assert _host.signature(contract.positional(later)) == _host.signature(
        contract.positional(first)
    )
    assert torch.equal(launch(contract, later), expected)
