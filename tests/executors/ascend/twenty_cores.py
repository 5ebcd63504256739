"""The emitted code on a chip with 20 cube cores.

torch_npu asks a card for its cores once, so `make emitted` gives these a process of their own.
"""

from dataclasses import replace

import pytest

from tests.executors.ascend.emitted.checks import assert_emitted_code_conforms
from tests.executors.ascend.emitted.ops import SMALL, WHOLE, any_sample
from tests.executors.ascend.stand_in import kernels
from torch_pypto._ops.families import gqa


@pytest.mark.parametrize("contract", WHOLE, ids=lambda contract: contract.name)
def test_on_twenty_cube_cores(contract, chip):
    chip("Ascend910B4", 20)
    each = any_sample(contract, 3)
    if contract is gqa.LM_HEAD:
        each = replace(each, widths=replace(SMALL, vocab=11000))
    assert_emitted_code_conforms(contract, each)
    assert kernels.launches[-1].spec.cube_cores == 20
