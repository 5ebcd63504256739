"""A kernel can interpret correctly and not compile, or be changed by a pass."""

import csv
import json
from dataclasses import replace

import pytest
import torch

from torch_pypto._contracts.checks import check
from torch_pypto._contracts.dense import CONTRACTS, DECODE_LAYER, PAGED_ATTENTION, PREFILL_LAYER
from torch_pypto._contracts.samples import Sample, Widths
from torch_pypto._pypto import calculator, families, interpreter, lowering, package
from torch_pypto._pypto.worker import Worker

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

SMALL = Widths(hidden=64, heads=4, kv_heads=2, head_dim=64, inner=96, vocab=6200)
LAST_PASS = "CodegenPreproc"


def single(contract, contexts):
    return (1,) * len(contexts) if contract is PREFILL_LAYER else None


def batch_of(contract, batch):
    """The first sequence has a first, a middle and a last turn of the loop over its context."""
    contexts = (140 if contract is PREFILL_LAYER and batch > 1 else 1100, *range(1, batch))
    return Sample(SMALL, contexts=contexts, new_tokens=single(contract, contexts))


def lowered(contract, sample):
    call = sample.operands(contract)
    sizes = check(contract, call)
    shape, dtype = contract.result_type(call, sizes)
    family = families.BY_OP[contract.name]
    tensors = family.kernel_tensors(call, torch.zeros(lowering.padded_shape(shape), dtype=dtype))
    return family.kernel_spec(contract, call, sizes, tensors), tensors


def assert_compiles_unchanged(contract, sample):
    with Worker() as worker:
        report = worker.call(
            interpreter.compile_verified,
            *lowered(contract, sample),
            calculator.build(),
            [LAST_PASS],
        )
        worker.finish()
        rows = list(csv.DictReader(report.read_text().splitlines()))
        functions = json.loads((report.parents[1] / "program.json").read_bytes())["functions"]
        (source,) = report.parents[1].glob("kernel_aicpu/controlFlow_host*.cpp")
        control_flow = source.read_text()
    assert {row["verifyResult"] for row in rows if LAST_PASS in row["passName"]} == {"PASS"}

    # PyPTO can be made to put a product and vector arithmetic in one task, which no core can run.
    tasks = [f for f in functions if "leaf" in f["func_magicname"]]
    opcodes = [{operation["opcode"] for operation in task["operations"]} for task in tasks]
    products = [each for each in opcodes if "A_MUL_B" in each]
    assert products
    assert not any(each & {"ADD", "MUL", "MULS", "CAST", "EXP"} for each in products)

    # In a graph, the AI CPU runs this much of its program before earlier work has finished.
    assert "GetInputData" not in control_flow.partition("WaitAicoreStart")[0]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [1, 3, 16])
@pytest.mark.parametrize("op", CONTRACTS)
def test_every_kernel(op, batch):
    assert_compiles_unchanged(CONTRACTS[op], batch_of(CONTRACTS[op], batch))


WIDE = replace(SMALL, heads=40, kv_heads=8, head_dim=128)
VARIANTS = {
    "Qwen3-14B's heads": (PAGED_ATTENTION, Sample(WIDE, contexts=(1100,))),
    "Qwen3-32B's heads": (PAGED_ATTENTION, Sample(replace(WIDE, heads=64), contexts=(1100, 5))),
    "head-major, windowed and masked": (
        PAGED_ATTENTION,
        Sample(SMALL, contexts=(1100, 5), head_major=True, page_size=1200, window=900, masked=True),
    ),
    "small pages, biases and interleaved RoPE": (
        DECODE_LAYER,
        Sample(SMALL, contexts=(40, 5), page_size=16, biases=True, interleaved=True),
    ),
    "a prompt of two chunks": (PREFILL_LAYER, Sample(SMALL, contexts=(140,), new_tokens=(130,))),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", VARIANTS)
def test_variants(case):
    assert_compiles_unchanged(*VARIANTS[case])


@pytest.mark.parametrize("op", CONTRACTS)
def test_context_and_batch_within_a_bucket_share_a_kernel(op):
    batches = [(5, 9, 2), (5000, 129, 1), tuple(range(100, 116))]
    contract = CONTRACTS[op]
    samples = (Sample(SMALL, contexts=each, new_tokens=single(contract, each)) for each in batches)
    specs = {lowered(contract, sample)[0] for sample in samples}
    assert len(specs) == 1


def test_a_cache_that_grows_by_a_token_keeps_its_kernel():
    grown = (Sample(SMALL, contexts=(n,), page_size=n, head_major=True) for n in (2, 127, 128, 513))
    assert len({lowered(DECODE_LAYER, sample)[0] for sample in grown}) == 1
