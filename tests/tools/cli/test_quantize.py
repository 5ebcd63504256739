import os
import signal

import pytest
import transformers

from tests.helpers.int8 import int8_names
from torch_pypto import from_pretrained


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
    save = transformers.PreTrainedModel.save_pretrained

    def save_and_be_terminated(*args, **kwargs):
        save(*args, **kwargs)
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", save_and_be_terminated)
    assert cli("quantize", checkpoint, "int8").status == 130
    assert not os.listdir()
