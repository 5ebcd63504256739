import json
from types import SimpleNamespace

import pytest
import torch

from tests.helpers.models import tiny, tokenizer
from torch_pypto._tools.cli.main import main

TEMPLATE = (
    "{% for m in messages %}"
    "{{ 'w2' if m.role == 'system' else 'w3' }} {{ m.content }} {% endfor %}w4"
)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("a model, é"), tokenizer()
    words.chat_template = TEMPLATE
    tiny("llama", torch.bfloat16).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        parsed = json.loads(out) if out and "--json" in arguments else None
        return SimpleNamespace(status=status, out=out, err=err, json=parsed)

    return run
