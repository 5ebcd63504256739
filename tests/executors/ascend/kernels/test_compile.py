"""A kernel can interpret correctly and not compile, or be changed by a pass."""

import csv
import json
from dataclasses import replace

import pytest

from tests.helpers.calls import UNSPLIT
from torch_pypto._executors.ascend import lowering
from torch_pypto._executors.ascend.pypto import calculator, interpreter, package
from torch_pypto._executors.ascend.pypto.worker import Worker
from torch_pypto._ops.families.gqa import (
    DECODE_LAYER,
    LM_HEAD,
    PAGED_ATTENTION,
    PREFILL_LAYER,
)
from torch_pypto._ops.samples.gqa import PROJECTIONS, Sample, Widths

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

SMALL = Widths(hidden=64, heads=4, kv_heads=2, head_dim=64, inner=96, vocab=6200)
FLOAT = Sample(SMALL)
INT8 = Sample(SMALL, int8=PROJECTIONS, biases=True, norm_biases=True)
LONGEST = {"paged_attention": 1030, "prefill_layer": 260}
LAST_PASS = "CodegenPreproc"
# Batches of 3 and 16 share a kernel.
BATCHES = [
    pytest.param((1, 3), id="1, 3"),
    pytest.param((16,), id="16", marks=pytest.mark.thorough),
]


def one_token_each(contract, contexts, sample=FLOAT):
    new_tokens = (1,) * len(contexts) if contract is PREFILL_LAYER else None
    return replace(sample, contexts=contexts, new_tokens=new_tokens)


def batches(contract, sample, longest, sizes):
    contexts = {1: (2 * longest,), 3: (longest, 1, 2), 16: tuple(range(1, 17))}
    return [(contract, one_token_each(contract, contexts[size], sample)) for size in sizes]


def lowered(contract, sample):
    return lowering.lower(contract, sample.operands(contract))


def assert_runnable(folder):
    # PyPTO can be made to put a product and vector arithmetic in one task, which no core can run.
    functions = json.loads((folder / "program.json").read_bytes())["functions"]
    tasks = [f for f in functions if "leaf" in f["func_magicname"]]
    opcodes = [{operation["opcode"] for operation in task["operations"]} for task in tasks]
    products = [each for each in opcodes if "A_MUL_B" in each]
    assert products
    assert not any(each & {"ADD", "MUL", "MULS", "CAST", "EXP"} for each in products)

    # In a graph, the AI CPU runs this much of its program before earlier work has finished.
    (control_flow,) = folder.glob("kernel_aicpu/controlFlow_host*.cpp")
    assert "GetInputData" not in control_flow.read_text().partition("WaitAicoreStart")[0]


def assert_compile_unchanged(cases):
    """The cases share a process, which takes as long to start as a small kernel to compile."""
    library, reports = calculator.build(), {}
    with Worker() as worker:
        for contract, sample in cases:
            arguments = *lowered(contract, sample), library, [LAST_PASS]
            report = worker.call(interpreter.compile_verified, *arguments)
            assert report not in reports
            assert_runnable(report.parents[1])
            reports[report] = contract.name, sample
        worker.finish()
        for report, case in reports.items():
            rows = csv.DictReader(report.read_text().splitlines())
            verdicts = {row["verifyResult"] for row in rows if LAST_PASS in row["passName"]}
            assert verdicts == {"PASS"}, case


@pytest.mark.slow
@pytest.mark.parametrize("sizes", BATCHES)
def test_every_kernel(sizes):
    """The loop over the longest context has a first, a middle and a last turn."""
    assert_compile_unchanged(
        case
        for contract in UNSPLIT.values()
        for case in batches(contract, FLOAT, LONGEST.get(contract.name, 5), sizes)
    )


@pytest.mark.slow
@pytest.mark.parametrize("sizes", BATCHES)
@pytest.mark.thorough
def test_int8(sizes):
    """The stages' kernels are parts of a layer's. A row of `down` is longer than a tile."""
    long_rows = replace(INT8, widths=replace(SMALL, inner=8704))
    assert_compile_unchanged(
        [
            *batches(DECODE_LAYER, long_rows, 5, sizes),
            *batches(PREFILL_LAYER, INT8, 5, sizes),
            *batches(LM_HEAD, INT8, 5, sizes),
        ]
    )


@pytest.mark.thorough
@pytest.mark.slow
def test_real_models_heads_and_the_options():
    wide = replace(SMALL, heads=40, kv_heads=8, head_dim=128)
    head_major = replace(FLOAT, head_major=True, page_size=700, window=600, masked=True)
    small_pages = replace(FLOAT, page_size=16, biases=True, interleaved=True)
    assert_compile_unchanged(
        [
            (PAGED_ATTENTION, Sample(wide, contexts=(1100,))),
            (PAGED_ATTENTION, Sample(replace(wide, heads=64), contexts=(600, 5))),
            (PAGED_ATTENTION, replace(head_major, contexts=(700, 5))),
            (DECODE_LAYER, replace(small_pages, contexts=(40, 5))),
            (PREFILL_LAYER, replace(FLOAT, contexts=(140,), new_tokens=(130,), int8=("down",))),
        ]
    )


@pytest.mark.parametrize("contract", UNSPLIT.values(), ids=UNSPLIT)
def test_context_and_batch_within_a_bucket_share_a_kernel(contract):
    batches = [(5, 9, 2, 7, 3), (5000, 129, 1, 1, 1, 1), tuple(range(100, 116))]
    assert len({lowered(contract, one_token_each(contract, each))[0] for each in batches}) == 1


def test_a_cache_that_grows_by_a_token_keeps_its_kernel():
    grown = (Sample(SMALL, contexts=(n,), page_size=n, head_major=True) for n in (2, 127, 128, 513))
    assert len({lowered(DECODE_LAYER, sample)[0] for sample in grown}) == 1
