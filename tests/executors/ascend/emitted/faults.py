"""The stand-in notices what would go wrong on a card. Each test has a kernel of its own."""

from dataclasses import replace

import pytest

from tests.executors.ascend.emitted.checks import results
from tests.executors.ascend.emitted.ops import ONE, SMALL
from tests.executors.ascend.stand_in import compiler, kernels
from tests.executors.ascend.stand_in.inputs import on_card
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._ops.families.gqa import MLP_BLOCK, QKV_ROPE_CACHE
from torch_pypto._ops.samples.gqa import Sample

pypto = package.load()
from torch_pypto_kernels.ascend import entry  # noqa: E402
from torch_pypto_kernels.ascend.gqa import kernels as gqa_kernels  # noqa: E402
from torch_pypto_kernels.ascend.pieces.tensors import chunks  # noqa: E402


def run_mlp(inner, tokens=1):
    sample = Sample(replace(SMALL, inner=inner), contexts=(1,) * tokens)
    return results(MLP_BLOCK, on_card(sample.operands(MLP_BLOCK), "npu"))


def test_a_load_of_a_whole_tile(monkeypatch):
    monkeypatch.setattr(entry, "bound_loads", lambda: None)
    with pytest.raises(kernels.Fault, match=r"a read \d+ bytes outside"):
        run_mlp(16)


def test_a_temporary_that_overruns_its_slot(monkeypatch):
    def copy_twice(t, spec):
        between = pypto.tensor(t.hidden.shape, pypto.DT_FP32, "between")
        for name, source, target in (("there", t.hidden, between), ("back", between, t.out)):
            for rows in chunks(t.hidden.shape[0], spec.rows, name):
                pypto.set_vec_tile_shapes(16, 64)
                x = rows.of(source)
                rows.store(x + 1.0 if source is between else pypto.cast(x, pypto.DT_FP32), target)

    monkeypatch.setattr(gqa_kernels, "mlp_block", copy_twice)
    with pytest.raises(kernels.Fault, match="outside"):
        run_mlp(32, tokens=129)


def test_an_instruction_that_is_not_written(monkeypatch):
    def kernel(t, spec):
        for rows in chunks(1, 1, "least"):
            pypto.set_vec_tile_shapes(1, 64)
            rows.store(pypto.amin(pypto.cast(t.hidden, pypto.DT_FP32), -1, True), t.out)

    monkeypatch.setattr(gqa_kernels, "mlp_block", kernel)
    with pytest.raises(RuntimeError, match=r"deleted function .*TROWMIN"):
        run_mlp(48)


def test_a_leaf_that_is_too_long(monkeypatch):
    monkeypatch.setattr(compiler, "_STACK", 512)
    with pytest.raises(RuntimeError, match="bytes of variables"):
        run_mlp(64)


def test_two_tasks_that_write_one_slot():
    call = replace(ONE, contexts=(3, 3)).operands(QKV_ROPE_CACHE)
    call.slots[1] = call.slots[0]
    with pytest.raises(kernels.Fault, match=r"a race for byte \d+ of argument"):
        results(QKV_ROPE_CACHE, on_card(call, "npu"))
