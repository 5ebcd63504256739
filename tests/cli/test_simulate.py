import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from transformers import GPT2Config, Qwen2Config, Qwen3Config

from torch_pypto._pypto import package
from torch_pypto._simulate.families import PRESETS, shape_of
from torch_pypto._simulate.workload import Step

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
def test_a_config_alone_gives_figures_and_a_swimlane(cli):
    Qwen3Config(**TINY).save_pretrained("<a> & b")
    done = cli("simulate", "<a> & b", "--context", 200, "--json", "--swimlane", "--keep", "kernels")
    found = done.json
    weights = 128 * (128 + 64 + 64 + 128 + 3 * 192)
    assert found["floor_cycles"] == pytest.approx(2 * (weights + 2 * 200 * 64) / 768, abs=5)
    assert found["ratio"] == found["cycles"] / found["floor_cycles"]
    assert [stage["name"] for stage in found["stages"]] == STAGES
    assert all(stage["cycles"] > 0 for stage in found["stages"])
    assert found["ms_per_token"] == pytest.approx((3 * found["cycles"] + 200) / 1.8e6)

    trace, picture, kept = map(Path, found["files"])
    events = json.loads(trace.read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["name"] for span in spans} == {*STAGES, "dispatch", "poll", "resolve"}
    last = max(span["ts"] + span["dur"] for span in spans if span["cat"] == "cores")
    assert 0.9 * found["cycles"] < last * 1800 <= found["cycles"]
    assert any(event["ph"] == "s" for event in events)
    text = " ".join(ElementTree.parse(picture).getroot().itertext())
    assert "A layer of <a> & b" in text
    assert "modelled" in text
    assert "Level 4: no data" in text
    assert (kept / "decode_layer" / "program.json").exists()
    assert "is there already" in cli("simulate", "<a> & b", "--keep", "kernels").err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["qwen3-14b", "--batch", 257], "the limits are a batch of 256"),
        (["qwen3-14b", "--context", 10**12], "the limits are"),
        (["./missing"], "is not a folder"),
        (["gpt2"], "and this is gpt2"),
        (["wide"], "head_dim is 256"),
    ],
)
def test_refusals(arguments, cause, cli):
    GPT2Config().save_pretrained("gpt2")
    Qwen3Config(**TINY | {"head_dim": 256}).save_pretrained("wide")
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


def test_biases_and_a_window_reach_the_kernel():
    config = Qwen2Config(**TINY, use_sliding_window=True, sliding_window=100, max_window_layers=0)
    workload = shape_of(config).workload(Step(unfused=True))
    qkv, attention, _ = workload.kernels
    assert {"q_bias", "k_bias", "v_bias"} <= qkv.tensors.keys()
    assert attention.spec.window == 100
    assert workload.stage_bytes["attention"] == 100 * 2 * 64 * 2
