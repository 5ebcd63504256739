import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from transformers import (
    DeepseekV3Config,
    DeepseekV32Config,
    GPT2Config,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
)

from tests.helpers import deepseek
from torch_pypto._executors.ascend.pypto import package
from torch_pypto._tools.simulate.families import PRESETS, shape_of
from torch_pypto._tools.simulate.workload import Step

pytestmark = pytest.mark.skipif(package.problem() is not None, reason="needs PyPTO")

TINY = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_hidden_layers": 3,
    "vocab_size": 600,
}
STAGES = ["qkv", "attention", "output", "gate_up", "down"]


@pytest.mark.slow
def test_a_chip_with_twenty_cube_cores(cli):
    Qwen3Config(**TINY).save_pretrained("model")
    found = cli("simulate", "model", "--chip", "910b4", "--json", "--swimlane", 1).json
    weights = 128 * (128 + 64 + 64 + 128 + 3 * 192)
    assert found["chip"] == "Ascend910B4"
    assert found["floor_cycles"] == pytest.approx(2 * (weights + 2 * 1024 * 64) / 640, abs=5)
    text = " ".join(ElementTree.parse(found["files"][1]).getroot().itertext())
    assert "cube cores (20) vector cores (40)" in " ".join(text.split())


@pytest.mark.slow
def test_a_config_alone_gives_figures_and_a_swimlane(cli):
    Qwen3Config(**TINY).save_pretrained("<a> & b")
    done = cli("simulate", "<a> & b", "--context", 200, "--json", "--swimlane", "--keep", "kernels")
    found = done.json
    weights = 128 * (128 + 64 + 64 + 128 + 3 * 192)
    assert found["floor_cycles"] == pytest.approx(2 * (weights + 2 * 200 * 64) / 768, abs=5)
    assert found["ratio"] == found["cycles"] / found["floor_cycles"]
    assert [stage["name"] for stage in found["stages"]] == STAGES
    assert all(stage["cycles"] > 0 for stage in found["stages"])
    waiting, size = found["cycles"] - found["floor_cycles"], 768 * (3 * found["floor_cycles"] + 200)
    assert found["ms_per_token"] == pytest.approx(3 * waiting / 1.8e6 + size / 1236e6)

    trace, picture, kept = map(Path, found["files"])
    events = json.loads(trace.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert (
        found["tasks"] >= sum(span["name"] in STAGES for span in spans) > found["task_graphs"] > 0
    )
    assert {span["name"] for span in spans} == {*STAGES, "dispatch", "poll", "resolve"}
    last = max(span["ts"] + span["dur"] for span in spans if span["cat"] == "cores")
    assert 0.9 * found["cycles"] < last * 1800 <= found["cycles"]
    assert any(event["ph"] == "s" for event in events)
    text = " ".join(ElementTree.parse(picture).getroot().itertext())
    assert "A layer of <a> & b" in text
    assert "modelled" in text
    assert "cube cores (24) vector cores (48)" in " ".join(text.split())
    assert "Level 4: no data" in text
    assert (kept / "decode_layer" / "program.json").exists()
    assert not list(kept.rglob("*pipe.swim.json")), "the cost model drew its own plots"
    assert "is there already" in cli("simulate", "<a> & b", "--keep", "kernels").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["qwen3-14b", "--batch", 257], "the limits are a batch of 256"),
        (["qwen3-14b", "--context", 10**12], "the limits are"),
        (["qwen3-32b", "--tp", 16], "num_key_value_heads is 8, which does not divide among 16"),
        (["deepseek-v3", "--tp", 3], "num_attention_heads is 128, which does not divide among 3"),
        (["qwen3-32b", "--tp", 2, "--unfused"], "cannot be priced unfused"),
        (["./missing"], "is not a folder"),
        (["gpt2"], "and this is gpt2"),
        (["wide"], "head_dim is 512"),
        (["typed"], "'hidden_size' expected int"),
    ],
)
def test_refusals(arguments, cause, cli):
    GPT2Config().save_pretrained("gpt2")
    Qwen3Config(**TINY | {"head_dim": 512}).save_pretrained("wide")
    Path("typed").mkdir()
    Path("typed/config.json").write_text('{"model_type": "qwen3", "hidden_size": "128"}')
    done = cli("simulate", *arguments)
    assert (done.status, done.out) == (1, "")
    assert cause in done.err
    assert not Path("simulation").exists()


@pytest.mark.parametrize("level", ["5", "-1", "1.5", "all"])
def test_other_swimlane_levels_are_refused(level, cli):
    with pytest.raises(SystemExit, match="2"):
        cli("simulate", "qwen3-14b", "--swimlane", level)


def test_the_floor_of_qwen3_14b():
    workload = PRESETS["qwen3-14b"].workload(Step(batch=16, context=4096))
    assert sum(workload.stage_bytes.values()) == 2 * 330_301_440 + 16 * 4096 * 4096


def test_a_prompts_floor_is_its_products():
    workload = PRESETS["qwen3-14b"].workload(Step(tokens=1024))
    assert workload.kernels[0].spec.prefill
    assert list(workload.stage_bytes) == ["qkv", "attention", "mlp"]
    assert sum(workload.stage_products.values()) == 1024 * 330_301_440


def test_drafts_attend_one_by_one_to_their_own_sequences():
    ((spec, tensors),) = PRESETS["qwen3-0.6b"].workload(Step(2, 200, tokens=3)).kernels
    assert spec.op == "prefill_layer" and not spec.prefill
    assert tensors["block_table"].tolist() == [[0, 1]] * 3 + [[2, 3]] * 3
    assert tensors["lengths"].flatten().tolist() == [198, 199, 200] * 2
    assert tensors["slots"][:6].flatten().tolist() == [197, 198, 199, 453, 454, 455]


@pytest.mark.parametrize(
    ("model", "tokens", "cause"),
    [
        ("qwen3-14b", 1025, "within the context"),
        *(
            (model, 2, "only for dense")
            for model in ("deepseek-v4", "qwen3-30b-a3b", "qwen3.5-27b")
        ),
    ],
)
def test_new_tokens_that_are_not_priced(model, tokens, cause):
    with pytest.raises(ValueError, match=cause):
        PRESETS[model].workload(Step(tokens=tokens))


def test_biases_and_a_window_reach_the_kernel():
    config = Qwen2Config(**TINY, use_sliding_window=True, sliding_window=100, max_window_layers=0)
    workload = shape_of(config).workload(Step(unfused=True))
    qkv, attention, _ = workload.kernels
    assert {"q_bias", "k_bias", "v_bias"} <= qkv.tensors.keys()
    assert attention.spec.window == 100
    assert workload.stage_bytes["attention"] == 100 * 2 * 64 * 2


def test_a_ranks_shard_of_qwen3_32b():
    whole, shard = (PRESETS["qwen3-32b"].workload(Step(tp=tp)) for tp in (1, 4))
    assert [kernel.spec.op for kernel in shard.kernels] == ["attention_block", "mlp_block"]
    assert {name: 4 * size for name, size in shard.stage_bytes.items()} == whole.stage_bytes


def test_the_floor_of_the_front_of_deepseek_v32():
    workload = PRESETS["deepseek-v3.2"].workload(Step(batch=16, context=4096))
    weights = 7168 * (1536 + 576 + 128 + 64) + 1536 * (128 * 192 + 64 * 128) + 512 * 128 * 256
    assert sum(workload.stage_bytes.values()) == 2 * (weights + 16 * (4096 * 128 + 2048 * 576))
    assert not workload.whole


@pytest.mark.parametrize(
    ("preset", "config"),
    [
        ("deepseek-v3", DeepseekV3Config()),
        ("deepseek-v3.2", DeepseekV32Config()),
        ("qwen3-30b-a3b", Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)),
    ],
)
def test_a_config_gives_its_presets_workload(preset, config):
    ours, theirs = (shape.workload(Step(tp=4)) for shape in (PRESETS[preset], shape_of(config)))
    assert [kernel.spec for kernel in ours.kernels] == [kernel.spec for kernel in theirs.kernels]
    assert ours[1:] == theirs[1:]


@pytest.mark.thorough
@pytest.mark.slow
def test_a_shard_of_latent_attention_and_experts(cli):
    deepseek.tiny("deepseek_v32", index_n_heads=4).config.save_pretrained("model")
    found = cli("simulate", "model", "--context", 100, "--tp", 2, "--json").json
    front = ["prolog", "indexer", "attention", "values"]
    assert [stage["name"] for stage in found["stages"]] == [*front, "output", "router", "experts"]
    assert found["stages"][-1]["floor_cycles"] == (2 * 64 + 32) * 3 * 128 * 2 // 768
    assert found["cycles"] > found["floor_cycles"]
    assert "Communication is left out" in found["notes"][0]
    assert "reads 2 of the 4 experts" in found["notes"][1]
