import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import deepseek
from tests.helpers.checkpoints import WRITERS, edit_json, edit_tensors, write
from tests.helpers.int8 import int8_names
from tests.helpers.models import forced_logits, prompts, tiny
from tests.helpers.values import assert_same_values, error, widened
from torch_pypto import from_pretrained, quantize
from torch_pypto._hf.quantization.shard_files import Shards


def test_what_it_writes_generates_and_checks(cli, checkpoint, ran):
    done = cli("quantize", checkpoint, "int8", "--skip", "down_proj", "--lm-head", "--json")
    assert (done.status, done.json["int8_projections"]) == (0, 13)
    assert len(int8_names(from_pretrained("int8"))) == 13
    reply = cli("generate", "int8", "w5 w6", "--system", "w7", "--max-new-tokens", 4, "--strict")
    assert reply.status == 0 and reply.out.split()
    assert ran.launches.count(("decode_layer", "cpu")) == 2 * 3
    assert cli("check", "int8").status == 0


def test_a_checkpoint_is_not_overwritten(cli, checkpoint):
    done = cli("quantize", checkpoint, checkpoint)
    assert done.status == 1 and "already holds a checkpoint" in done.err


@pytest.mark.parametrize("skip", ["down", "down_proj,o_proj"])
def test_a_name_that_matches_nothing_writes_nothing(skip, cli, checkpoint):
    done = cli("quantize", checkpoint, "int8", "--skip", skip)
    assert done.status == 1 and f"{skip!r} names no projection" in done.err
    assert not os.listdir()


def test_being_terminated_leaves_nothing(cli, checkpoint, monkeypatch):
    finish = Shards.finish

    def finish_and_be_terminated(shards):
        finish(shards)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Shards, "finish", finish_and_be_terminated)
    assert cli("quantize", checkpoint, "models/int8").status == 130
    assert not os.listdir()


@pytest.mark.parametrize("bits", [8, 4])
def test_it_writes_what_quantize_makes(bits, cli):
    model = tiny("qwen2", tie_word_embeddings=True)
    model.generation_config.max_new_tokens = 17
    model.save_pretrained("float", max_shard_size="100KB")
    flags = "--bits", bits, "--dtype", "bfloat16", "--skip", "k_proj", "--lm-head", "--json"
    assert cli("quantize", "float", "out", *flags).json[f"int{bits}_projections"] == 13
    model = from_pretrained("float", dtype=torch.bfloat16)
    loaded = from_pretrained("out")
    assert_same_values(loaded, quantize(model, bits=bits, skip="k_proj", lm_head=True))
    assert loaded.generation_config.max_new_tokens == 17
    index = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert len(shards := {*index.values()}) > 1
    assert index == {name: file for file in shards for name in load_file(f"out/{file}")}


@pytest.mark.parametrize(
    ("family", "layout", "bits"),
    [
        ("deepseek_v4", "deepseek_v4", 8),
        ("deepseek_v32", "fp8_ue8m0", 8),
        pytest.param("deepseek_v3", "fp8", 8, marks=pytest.mark.thorough),
        pytest.param("qwen3_moe", "fp8", 8, marks=pytest.mark.thorough),
        pytest.param("qwen3_moe", "awq", 8, marks=pytest.mark.thorough),
        pytest.param("deepseek_v4", "deepseek_v4", 4, marks=pytest.mark.thorough),
        pytest.param("deepseek_v3", None, 4, marks=pytest.mark.thorough),
    ],
)
def test_codes_become_those_of_the_floats_that_they_stand_for(family, layout, bits, cli, ran):
    oracle = deepseek.tiny(family)
    if layout:
        oracle = write(oracle, Path("source"), WRITERS[layout], shards=3)
    else:
        oracle.save_pretrained("source")
    assert cli("quantize", "source", "out", "--bits", bits, "--skip", "layers.1.mlp").status == 0
    loaded = from_pretrained("out", strict=True)
    assert_same_values(loaded, quantize(oracle, bits=bits, skip="layers.1.mlp"))
    forced_logits(loaded, *prompts(9), 1, "paged")
    assert {executor for _, executor in ran.launches} == {"cpu"}
    assert "int8_linear" not in dict(ran.launches)


@pytest.mark.thorough
def test_act_order_is_undone(cli):
    oracle = write(
        tiny(hidden_size=128, intermediate_size=192), Path("a"), WRITERS["gptq_act_order"]
    )
    assert cli("quantize", "a", "b").status == 0
    ids = prompts(9)[0]
    assert error(widened(from_pretrained("b"))(ids).logits, oracle(ids).logits) < 0.05


def test_codes_that_are_in_the_format_already_are_kept(cli):
    write(tiny(intermediate_size=160), Path("a"), WRITERS["compressed_w4a16"], skip="mlp")
    assert cli("quantize", "a", "b", "--bits", 4).status == 0
    assert_same_values(from_pretrained("b"), quantize(from_pretrained("a"), bits=4))


def test_a_decoder_with_a_tied_head_and_a_tensor_too_many(cli):
    model = tiny(tie_word_embeddings=True)
    model.model.save_pretrained("decoder")
    edit_tensors(Path("decoder/model.safetensors"), lambda x: x.update(score=torch.ones(3)))
    done = cli("quantize", "decoder", "out")
    assert done.status == 0 and "such as score, are no part of the model" in done.err
    assert_same_values(from_pretrained("out"), quantize(model))


def test_a_disk_without_room_is_named_first(cli, checkpoint, monkeypatch):
    size = cli("quantize", checkpoint, "fits", "--json").json["bytes"]
    for share, status in ((1.02, 0), (0.98, 1)):
        room = SimpleNamespace(free=share * size)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, room=room: room)
        assert (done := cli("quantize", checkpoint, share)).status == status
    assert "MB free" in done.err and sorted(os.listdir()) == ["1.02", "fits"]


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("fp8", lambda x: x.pop(f"{UP}.weight_scale_inv"), f"{UP}.weight_scale_inv"),
        (None, lambda x: x[f"{UP}.weight"][-1].fill_(torch.nan), f"{UP} holds a NaN"),
        (None, lambda x: x.pop(f"{UP}.weight"), f"has no {UP}.weight"),
    ],
)
def test_a_damaged_source_is_named_and_leaves_nothing(layout, change, message, cli):
    write(tiny(), Path("a"), WRITERS[layout]) if layout else tiny().save_pretrained("a")
    edit_tensors(Path("a/model.safetensors"), change)
    done = cli("quantize", "a", "b")
    assert done.status == 1 and message in done.err and os.listdir() == ["a"]


def test_a_log_shows_progress(cli, checkpoint, monkeypatch):
    monkeypatch.setattr("torch_pypto._tools.cli.quantize._LINE_BYTES", 100_000)
    done = cli("quantize", checkpoint, "out", "--json")
    assert done.err.count("Quantised ") == done.json["bytes"] // 100_000 > 1


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_checkpoint(cli):
    """Each of 40 shards is a copy of one layer's 4 MB."""
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 1}
    write(tiny(dtype=torch.bfloat16, **shape), source := Path("source"), WRITERS["fp8"])
    assert cli("quantize", source, "warm").status == 0
    state, places = load_file(source / "model.safetensors"), {}
    for layer in range(40):
        own = {
            n.replace(".0.", f".{layer}."): x for n, x in state.items() if ".0." in n or not layer
        }
        save_file(own, source / f"{layer}.safetensors")
        places |= dict.fromkeys(own, f"{layer}.safetensors")
    (source / "model.safetensors").unlink()
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    edit_json(source / "config.json", lambda x: x.update(num_hidden_layers=40, layer_types=None))
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
    before = _resident("VmRSS")
    done = cli("quantize", source, "out", "--json")
    assert done.status == 0, done.err
    size = done.json["bytes"]
    assert size > 140e6 and _resident("VmHWM") - before < size / 3
