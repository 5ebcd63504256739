"""A list of ops that one call runs."""

import sys
import threading

import pytest
import torch

from tests.helpers.calls import bits, changed, launch
from tests.ops.cases import SAMPLES
from torch_pypto import _host
from torch_pypto._ops.families import gqa
from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.gqa import Sample
from torch_pypto._runtime import program
from torch_pypto._runtime.dispatch import OPS

LAYER = gqa.DECODE_LAYER


def call_of(contract, call, links=()):
    args = list(contract.positional(call | Operands(executor="cpu")))
    return program.Call(contract.name, args, links)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_op_in_one_list_gives_the_bits_that_it_gives_alone(count, threads, ran):
    threads(count)
    samples = {contract: next(iter(each.values())) for contract, each in SAMPLES.items()}
    alone = [launch(contract, each.operands(contract)) for contract, each in samples.items()]
    together = program.run([call_of(c, each.operands(c)) for c, each in samples.items()])
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(alone, together, strict=True))
    assert ran.launches == [(contract.name, "cpu") for contract in samples] * 2


@pytest.mark.parametrize("wrong", ["slots", "up_weight"])
def test_every_call_is_checked_before_any_runs(wrong):
    call = Sample().operands(LAYER)
    keys, change = (
        call.key_cache.clone(),
        {"slots": call.slots + 10**6, "up_weight": call.up_weight[1:]},
    )
    calls = [call_of(LAYER, call), call_of(LAYER, changed(call, **{wrong: change[wrong]}))]
    with pytest.raises((IndexError, ValueError), match=wrong):
        program.run(calls)
    assert torch.equal(bits(call.key_cache), bits(keys))


def test_a_call_that_runs_apart_finds_earlier_results_finished():
    call = Sample().operands(LAYER)
    expected = launch(LAYER, changed(call, hidden=launch(LAYER, call)))
    gapped = changed(call, cos=call.cos.repeat_interleave(2, 1)[:, ::2])  # which is copied first
    version = call.key_cache._version
    results = program.run([call_of(LAYER, call), call_of(LAYER, gapped, [(0, 0)])])
    assert torch.equal(results[1], expected)
    assert call.key_cache._version == version + 2


def test_the_gil_is_released():
    """With no forced switches, another thread runs only if the kernels let go of the GIL."""
    call = Sample(contexts=(300,), new_tokens=(300,)).operands(gqa.PREFILL_LAYER)
    go, seen, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    calls = [call_of(gqa.PREFILL_LAYER, call) for _ in range(20)]
    other.start()
    try:
        sys.setswitchinterval(100)
        batch = _host.Batch()
        for each in calls:
            OPS[each.op].add_to(batch, tuple(each.args))
        go.set()
        batch.run(1)
        assert seen
    finally:
        sys.setswitchinterval(interval)
        go.set()
        other.join()
