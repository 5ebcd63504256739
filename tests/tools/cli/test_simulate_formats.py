import pytest
from transformers import DeepseekV4Config, Qwen3Config

from tests.helpers import deepseek
from tests.tools.cli.test_simulate import TINY
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._tools.simulate.families import PRESETS, shape_of
from torch_pypto._tools.simulate.quantization import in_format, of_checkpoint
from torch_pypto._tools.simulate.workload import Step

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": True}


def kernels_of(config, folder, tp=1):
    config.save_pretrained(folder)
    step = Step(quantization=of_checkpoint(str(folder), config), tp=tp)
    return shape_of(config).workload(step).kernels


def formats(kernels):
    return {each.name: each.format for kernel in kernels for each in kernel.spec.weights}


def test_the_floor_counts_codes_and_scales():
    workload = PRESETS["qwen3-14b"].workload(Step(quantization=in_format("uint4")))
    assert sum(workload.stage_bytes.values()) == 330_301_440 * (64 + 4) // 128 + 1024 * 4096


def test_a_ranks_share_cuts_the_groups():
    step = Step(quantization=in_format("int4", group=256), tp=8)
    _, mlp = PRESETS["qwen3-14b"].workload(step).kernels
    assert mlp.tensors["down_weight_scale"].shape == (1, 5120, 2176 // 128)


def test_what_a_config_leaves_out_stays_float(tmp_path):
    scheme = FP8 | {"modules_to_not_convert": ["down_proj"]}
    found = formats(kernels_of(Qwen3Config(**TINY, quantization_config=scheme), tmp_path))
    assert found == dict.fromkeys(("q", "k", "v", "o", "gate", "up"), "fp8") | {"down": "float"}


def test_act_order_reaches_the_kernel_but_for_a_split_output(tmp_path):
    config = Qwen3Config(**TINY | {"num_key_value_heads": 2}, quantization_config=GPTQ)
    (layer,) = kernels_of(config, tmp_path)
    assert set(formats([layer]).values()) == {"int4"}
    assert layer.tensors["o_weight_order"].shape == (1, 128)
    assert formats(kernels_of(config, tmp_path, tp=2))["o"] == "float"


def test_v4_as_it_is_published(tmp_path):
    shape = {"num_hidden_layers": 1, "layer_types": [deepseek.SPARSE]}
    config = DeepseekV4Config(**shape, expert_dtype="fp4", quantization_config=FP8)
    found = formats(kernels_of(config, tmp_path, tp=4))
    assert {name for name, form in found.items() if form == "fp4"} == {"experts_in", "experts_out"}
    in_fp8 = {name for name, form in found.items() if form == "fp8"}
    assert in_fp8 == {"q_down", "q_up", "kv_down", "o_up", "index_q", "gate", "up", "down"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["qwen3-14b", "--format", "int4", "--group", 24], "a multiple of 16"),
        (["qwen3-14b", "--group", 32], "need --format"),
        (["other"], "is quantised with bitsandbytes"),
    ],
)
def test_refusals(arguments, cause, cli):
    Qwen3Config(**TINY, quantization_config={"quant_method": "bitsandbytes"}).save_pretrained(
        "other"
    )
    done = cli("simulate", *arguments)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err


@pytest.mark.thorough
@pytest.mark.slow
def test_a_quantized_config_is_priced_as_it_is(cli):
    Qwen3Config(**TINY, quantization_config=GPTQ).save_pretrained("model")
    found = cli("simulate", "model", "--context", 16, "--json").json
    weights = 128 * (128 + 64 + 64 + 128 + 3 * 192)
    assert found["quantization"] == "int4"
    assert found["floor_cycles"] == pytest.approx((weights * 34 / 64 + 4 * 16 * 64) / 768, abs=5)
    assert all(stage["cycles"] > 0 for stage in found["stages"])
