"""The PyPTO kernels of latent attention, experts and split layers, against their references."""

import pytest

from tests.ops.deepseek_cases import CASES, assert_conforms
from torch_pypto._executors.ascend import families

EXECUTORS = [
    pytest.param("sim", marks=pytest.mark.slow),
    pytest.param("ascend", marks=pytest.mark.npu),
]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "case", [name for name, (op, _) in CASES.items() if op.name in families.BY_OP]
)
def test_matches_the_reference(case, executor):
    contract, sample = CASES[case]
    assert_conforms(contract, lambda: sample.operands(contract), executor)
