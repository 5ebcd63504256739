"""Every op, on every executor, against its reference. The calls are those of `cases`."""

import re

import pytest
import torch

from tests.helpers.calls import (
    EXECUTORS,
    INSTRUCTION_SETS,
    assert_conforms,
    launch,
    placed,
)
from tests.ops.cases import CASES, SAMPLES, is_thorough, reasons_to_decline
from torch_pypto._ops.families import CONTRACTS
from torch_pypto._ops.operands import PROJECTION_OF, Operands
from torch_pypto._ops.weights import FLOAT, FORMATS
from torch_pypto._runtime import choice
from torch_pypto._runtime.errors import ExecutorError

thorough = pytest.mark.thorough
each_op = pytest.mark.parametrize("contract", CONTRACTS.values(), ids=CONTRACTS)


def on(case, executor):
    costly = [thorough] if is_thorough(case, executor) else []
    return pytest.param(case, executor, marks=[*EXECUTORS[executor], *costly])


@pytest.mark.parametrize(
    ("case", "executor"),
    [on(case, executor) for case in CASES for executor in EXECUTORS],
    indirect=["executor"],
)
def test_matches_the_reference_or_declines(case, executor):
    contract, sample = CASES[case]
    reasons = reasons_to_decline(case, executor)
    if sample.dtype == torch.float32 and executor not in ("cpu", "reference"):
        reasons.append("bfloat16 and float16, not torch.float32")
    if not reasons:
        assert_conforms(contract, lambda: sample.operands(contract), executor)
    else:
        reason = "|".join(map(re.escape, reasons))
        message = f"the {executor} executor cannot run {contract.name}: .*({reason})"
        with pytest.raises(ExecutorError, match=message):
            launch(contract, placed(sample.operands(contract), executor), executor)


def test_every_executor_is_here():
    assert set(EXECUTORS) - set(INSTRUCTION_SETS) == set(choice.NAMES) - {"auto", "cpu"}


@each_op
def test_an_op_has_cases_in_16_and_32_bits_and_in_each_format_that_it_takes(contract):
    samples = SAMPLES[contract].values()
    assert {sample.dtype for sample in samples} >= {torch.bfloat16, torch.float32}
    calls = [sample.operands(contract) for sample in samples]
    for scale in (name for name in contract.names if name.endswith("_weight_scale")):
        weights = filter(None, (getattr(call, PROJECTION_OF[scale]) for call in calls))
        taken = set(FORMATS.values()) - ({FLOAT} if scale in contract.required.split() else set())
        assert {weight.format for weight in weights} == taken, scale


@each_op
@pytest.mark.parametrize(
    ("which", "name"),
    [
        (-1, "cpu"),
        pytest.param(0, "cpu", marks=thorough),
        pytest.param(-1, "reference", marks=thorough),
    ],
)
def test_the_schema_and_the_fake_kernel_tell_what_the_op_does(contract, which, name):
    call = [*SAMPLES[contract].values()][which].operands(contract)
    for cache in set(contract.written) & set(call.tensors()):
        getattr(call, cache).nan_to_num_()  # opcheck takes NaN != NaN for a write
    args = contract.positional(call | Operands(executor=name))
    assert set(torch.library.opcheck(contract.op, args).values()) == {"SUCCESS"}
