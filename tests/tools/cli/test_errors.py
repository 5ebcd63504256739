"""Each error is one line that names its cause."""

import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

UP = "model.layers.1.mlp.up_proj.weight"


def config_with(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def without_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors[UP]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def without(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def assert_one_line(done, cause):
    assert (done.status, done.out) == (1, "")
    assert re.fullmatch(f"error: .*{cause}.*\n", done.err) and len(done.err) < 400


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (config_with(model_type="t5"), "not a causal language model"),
        (config_with(model_type="new", auto_map={"AutoConfig": "a.B"}), "--trust-remote-code"),
        (config_with(intermediate_size=64), "has another shape than config.json"),
        (config_with(num_attention_heads=0), "cannot load .*model"),
        (without_a_weight, f"has no {UP}"),
        (without("token*"), "tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "the tokenizer of model"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% if"), "chat template"),
    ],
)
def test_a_model_that_cannot_be_loaded(damage, cause, cli, checkpoint, tmp_path):
    damage(shutil.copytree(checkpoint, tmp_path / "model"))
    assert_one_line(cli("generate", "model"), cause)


@pytest.mark.parametrize(
    "command", ["generate", "chat", "explain", "check", "simulate", "quantize"]
)
def test_a_folder_that_holds_no_known_model(command, cli, checkpoint, tmp_path):
    arguments = [command, "model", *["out"] * (command == "quantize")]
    config_with(model_type="new")(folder := shutil.copytree(checkpoint, tmp_path / "model"))
    assert_one_line(cli(*arguments), "model is a 'new', which transformers .* lacks")
    without("config.json")(folder)
    assert_one_line(cli(*arguments), "model has no config.json")


def test_bad_arguments(cli, checkpoint, capsys):
    assert_one_line(cli("generate", checkpoint, "--device=card"), "no device 'card' here")
    assert_one_line(cli("generate", "models/a/b"), "neither a folder nor a name")
    with pytest.raises(SystemExit, match="2"):
        cli("generate", checkpoint, "--top-p=2")
    assert re.fullmatch("error: .*'2' is not a number from 0 to 1.*\n", capsys.readouterr().err)
