"""Ops that are queued, and then run back to back."""

import sys
import threading

import pytest
import torch

from tests.calls import bits, changed, launch
from tests.ops.deepseek_cases import SAMPLES
from torch_pypto import _ops
from torch_pypto._contracts import dense
from torch_pypto._contracts.samples import Sample
from torch_pypto._executors import host_queue

LAYER = dense.DECODE_LAYER


def arguments(contract, call):
    return contract.positional(vars(call) | {"executor": "cpu"})


@pytest.mark.parametrize("count", [1, 2, 3])
def test_every_op_in_one_queue_gives_the_bits_that_it_gives_alone(count, threads, ran):
    threads(count)
    samples = {contract: next(iter(each.values())) for contract, each in SAMPLES.items()}
    samples |= dict.fromkeys(dense.CONTRACTS.values(), Sample())
    samples[dense.PREFILL_LAYER] = Sample(contexts=(40,), new_tokens=(20,))

    def calls():
        return [(_ops.OPS[c.name], arguments(c, each.operands(c))) for c, each in samples.items()]

    alone = [op.run(*args) for op, args in calls()]
    again = calls()
    with host_queue.deferred():
        queued = [op.queue(args) for op, args in again]
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(alone, queued, strict=True))
    assert ran.launches == [(contract.name, "cpu") for contract in samples] * 2


def test_a_queued_call_is_checked_like_any_other():
    call = Sample().operands(LAYER)
    expected = _ops.OPS[LAYER.name].run(*arguments(LAYER, call))
    version = call.key_cache._version
    with host_queue.deferred():
        with pytest.raises(IndexError, match=r"slots\[0\]"):
            _ops.launch(LAYER.name, *arguments(LAYER, changed(call, slots=call.slots + 10**6)))
        with pytest.raises(ValueError, match="up_weight must be"):
            _ops.launch(LAYER.name, *arguments(LAYER, changed(call, up_weight=call.up_weight[1:])))
        out = _ops.launch(LAYER.name, *arguments(LAYER, call))
    assert torch.equal(out, expected)
    assert call.key_cache._version == version + 1


def test_a_strided_result_is_copied_only_once_it_is_there():
    call = Sample().operands(LAYER)
    expected = launch(
        LAYER, changed(call, hidden=launch(LAYER, call)[:, :1].expand_as(call.hidden))
    )
    with host_queue.deferred():
        first = _ops.launch(LAYER.name, *arguments(LAYER, call))
        strided = changed(call, hidden=first[:, :1].expand_as(first))
        out = _ops.launch(LAYER.name, *arguments(LAYER, strided))
    assert torch.equal(out, expected)


def test_the_gil_is_released():
    """With no forced switches, another thread runs only if the kernels let go of the GIL."""
    call = Sample(contexts=(300,), new_tokens=(300,)).operands(dense.PREFILL_LAYER)
    go, seen, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: (go.wait(), seen.append(True)))
    other.start()
    try:
        sys.setswitchinterval(100)
        with host_queue.deferred():
            for _ in range(20):
                launch(dense.PREFILL_LAYER, call)
            go.set()
            host_queue.state.queue.run(1)
            assert seen
    finally:
        sys.setswitchinterval(interval)
        go.set()
        other.join()
