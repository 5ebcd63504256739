"""The cost model is deterministic, so one small layer guards the tuning. Others are benchmarks."""

from dataclasses import replace

import pytest

from torch_pypto._executors.ascend.pypto import package
from torch_pypto._tools.simulate.families import PRESETS
from torch_pypto._tools.simulate.pricing import simulate
from torch_pypto._tools.simulate.workload import Step


@pytest.mark.slow
@pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")
def test_a_narrow_layer_with_the_heads_of_qwen3_32b():
    """Its tasks are short, so each added dependency shows. A tile that spills here is an error."""
    large = PRESETS["qwen3-32b"]
    narrow = replace(large, widths=replace(large.widths, hidden=512, inner=3072))
    found = simulate(narrow.workload(Step(batch=16, context=1024)), "")
    assert found.cycles / found.floor_cycles <= 2.9, found.stages
