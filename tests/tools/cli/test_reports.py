import pytest

from tests.helpers.models import tiny


@pytest.mark.parametrize("options", [[], ["--patch"]])
def test_explain(options, cli, checkpoint):
    fused = [
        {"op": "decode_layer", "executor": "cpu", "calls": 2},
        {"op": "lm_head", "executor": "cpu", "calls": 1},
    ]
    assert cli("explain", checkpoint, "--json", *options).json == {"fused": fused, "refusals": []}


def test_explain_gives_the_reason_and_the_line(cli):
    tiny(hidden_act="gelu").save_pretrained("gelu")
    *_, reason, line = cli("explain", "gelu").out.splitlines()
    assert reason == "  pattern: the MLP is not SwiGLU: it has gelu"
    assert "activations.py:" in line


def test_doctor(cli):
    done = cli("doctor", "--json")
    assert (done.status, done.json["backend_registered"]) == (0, True)
    assert done.json["executors"]["cpu"]["usable"]
    assert "auto picks cpu for cpu tensors" in cli("doctor").out
