import json
from types import SimpleNamespace

import pytest
import torch

from tests.helpers.chats import chatting
from tests.helpers.models import tiny
from torch_pypto._tools.cli.main import main


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a model, é")
    tiny("llama", torch.bfloat16).save_pretrained(folder)
    chatting().save_pretrained(folder)
    return folder


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, parses=True):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        parsed = json.loads(out) if parses and out and "--json" in arguments else None
        return SimpleNamespace(status=status, out=out, err=err, json=parsed)

    return run
