import pytest

from tests.helpers import gated_delta
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._tools.simulate.families import PRESETS, shape_of
from torch_pypto._tools.simulate.workload import Step

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

MLP = 3 * 5120 * 17408


@pytest.mark.parametrize("size", gated_delta.PUBLISHED)
def test_a_published_config_gives_its_preset(size):
    assert shape_of(gated_delta.published(size)) == PRESETS[f"qwen3.5-{size}"]


@pytest.mark.parametrize("step", [Step(16, 4096), Step(16, 4096, unfused=True)], ids=str)
def test_the_floors_have_the_states_read_and_write_and_the_gates_rows(step):
    delta = PRESETS["qwen3.5-27b"].workload(step)
    (attention,) = delta.others
    assert (delta.layers, attention.layers) == (48, 16)
    weights = 5120 * (10240 + 2 * 6144 + 2 * 48) + 10240 * 4 + MLP
    states = 48 * 128 * 128 * 4 + 10240 * 4 * 2
    assert sum(delta.stage_bytes.values()) == 2 * weights + 16 * 2 * states
    weights = 5120 * (3 * 6144 + 2 * 1024) + MLP
    assert sum(attention.stage_bytes.values()) == 2 * (weights + 16 * 4096 * 2 * 1024)


def test_a_rank_has_part_of_each_projection_and_all_of_the_state():
    whole, shard = (PRESETS["qwen3.5-27b-delta"].workload(Step(tp=tp)) for tp in (1, 4))
    assert [x.spec.op for x in shard.kernels] == ["delta_inputs", "delta_output", "mlp_block"]
    assert whole.stage_bytes.pop("delta_rule") == shard.stage_bytes.pop("delta_rule")
    assert {name: 4 * size for name, size in shard.stage_bytes.items()} == whole.stage_bytes


def test_more_experts_than_a_tensor_holds_come_in_banks():
    workload = PRESETS["qwen3.5-397b-a17b"].workload(Step())
    assert "reads 10 of the 512 experts held" in workload.notes[-1]
    assert "experts_in_2_weight" in workload.kernels[-1].tensors


@pytest.mark.slow
@pytest.mark.thorough
def test_each_kind_of_layer_is_priced_and_counted(cli):
    gated_delta.tiny("qwen3_next").config.save_pretrained("model")
    found = cli("simulate", "model", "--context", 100, "--json", "--keep", "kernels").json
    ends = "output", "router", "experts"
    kinds = {"delta": ("inputs", "delta_rule", *ends), "attention": ("qkv", "attention", *ends)}
    stages = {stage["name"]: stage["cycles"] for stage in found["stages"]}
    assert list(stages) == [f"{kind}: {name}" for kind in kinds for name in kinds[kind]]
    assert all(stages.values())
    twice = sum(stages[f"delta: {name}"] for name in kinds["delta"])
    assert found["layers"] == 3
    floors = sum(x["floor_cycles"] * (1 + x["name"].startswith("delta")) for x in found["stages"])
    cycles = found["cycles"] + twice + floors * (1382.4 / 1236 - 1)
    assert found["ms_per_token"] == pytest.approx(cycles / 1.8e6, rel=1e-3)
