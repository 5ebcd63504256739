import pytest
from transformers import DeepseekV4Config

from tests.helpers import deepseek
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._tools.simulate.families import PRESETS, shape_of
from torch_pypto._tools.simulate.workload import Step

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")


def test_the_floor_of_hca_at_a_step_that_closes_a_group():
    closing, next_one = (
        sum(PRESETS["deepseek-v4-hca"].workload(Step(4, context)).stage_bytes.values())
        for context in (8192, 8193)
    )
    weights = 4096 * (1024 + 3 * 512) + 1024 * 64 * 512 + 2 * 8192 * 4096
    assert next_one == 2 * (weights + 4 * (128 + 64) * 512) + 4 * 24 * 4 * 4096
    assert closing - next_one == 2 * 4 * 128 * 2 * 512


def test_the_default_config_is_the_preset():
    types = [deepseek.SLIDING, deepseek.SPARSE, deepseek.HEAVY]
    config = DeepseekV4Config(num_hidden_layers=3, layer_types=types)
    assert shape_of(config) == PRESETS["deepseek-v4"]
    workload = shape_of(config).workload(Step())
    assert list(workload.stage_bytes) == ["sliding", "csa", "hca", "experts"]
    assert "reads 6 of the 256" in workload.notes[-1]


def test_a_rank_has_all_of_attention_and_its_share_of_the_experts():
    whole, shard = (PRESETS["deepseek-v4"].workload(Step(batch=2, tp=tp)) for tp in (1, 32))
    assert [kernel.spec.op for kernel in shard.kernels[3:]] == ["hyper_moe_block", "hyper_write"]
    assert [x.spec for x in shard.kernels[:3]] == [x.spec for x in whole.kernels[:3]]
    others = 256 * 4096 * 2 + 24 * 4 * 4096 * 4  # the router and the mixes
    assert shard.stage_bytes["experts"] == others + 2 * 3 * 4096 * (8 * 2048 + 64)


def test_a_block_is_not_unfused(cli):
    assert "not priced unfused" in cli("simulate", "deepseek-v4", "--unfused").err


@pytest.mark.thorough
@pytest.mark.slow
def test_each_of_a_configs_layer_types_has_a_row(cli):
    types = {"layer_types": [deepseek.HEAVY], "mlp_layer_types": ["moe"], "num_hidden_layers": 1}
    deepseek.tiny("deepseek_v4", **types).config.save_pretrained("model")
    found = cli("simulate", "model", "--context", 16, "--json").json
    assert [stage["name"] for stage in found["stages"]] == ["hca", "experts"]
    assert all(stage["cycles"] > stage["floor_cycles"] > 0 for stage in found["stages"])
    assert found["ms_per_token"] is None
