"""Holds a call's emitted code to the reference, in several orders of its tasks."""

import itertools
from contextlib import contextmanager

import pytest
import torch

from tests.executors.ascend.stand_in import device, kernels
from tests.executors.ascend.stand_in.inputs import on_card
from tests.helpers.calls import assert_conforms, bits, changed, launch

SEEDS = (0, 1, 2)


def cases(quick, thorough):
    """Parametrises a test by `contract` and `sample`."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(thorough, pytest.mark.thorough)
    every = quick | thorough
    assert len(every) == len(quick) + len(thorough)
    return pytest.mark.parametrize(
        ("contract", "sample"), [pytest.param(*every[n], id=n, marks=marks[n]) for n in every]
    )


@contextmanager
def in_orders(seeds):
    """The launches take these in turn."""
    before, kernels.orders = kernels.orders, itertools.cycle(seeds)
    try:
        yield
    finally:
        kernels.orders = before


def _with_own_caches(contract, call):
    written = set(contract.written) & set(call.tensors())
    return changed(call, **{name: getattr(call, name).clone() for name in written})


def results(contract, call):
    """The bits of all that a launch writes. `call` is on the card, and stays as it is."""
    call = _with_own_caches(contract, call)
    out = launch(contract, call, "ascend")
    found = [bits(t) for t in (out, *map(call.tensors().get, contract.written)) if t is not None]
    device.raise_failure()
    return found


def assert_emitted_code_conforms(contract, sample):
    call = sample.operands(contract)
    placed, found = on_card(call, "npu"), []
    for seed in SEEDS:
        with in_orders([seed]):
            found.append(results(contract, placed))
    assert kernels.launches[-1].spec in kernels.sources
    for other in found[1:]:
        assert all(map(torch.equal, found[0], other))
    del placed
    assert_conforms(contract, lambda: _with_own_caches(contract, call), "ascend")
