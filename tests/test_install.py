"""The package as users get it."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers.models import SMOLLM2

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["transformers", "safetensors", "pypto", "torch_npu", "triton"]))
import torch
from tests.compiler.decoder import Decoder, logits

model = Decoder()
with torch.no_grad():
    logits(model, torch.compile(model, backend="pypto", options={"strict": True}))
    import torch_pypto
    torch_pypto.explain(model, torch.tensor([[1], [2]]), torch.tensor([0]))
"""


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_backend_is_found_with_no_import_and_needs_no_extra():
    assert "decode_layer  cpu       2" in run(sys.executable, "-c", WITHOUT_EXTRAS, cwd=ROOT)


def test_a_wheel_built_from_a_git_url_generates_text(tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O0")  # a third of the time
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    shutil.copytree(
        ROOT, clone, ignore=shutil.ignore_patterns(".git", ".venv*", ".*_cache", "build")
    )
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "-A"], [*author, "commit", "-qm", "Copy"]):
        run("git", *arguments, cwd=clone)
    pip = [sys.executable, "-m", "pip", "-q"]
    run(*pip, "wheel", "--no-deps", "--no-cache-dir", f"git+{clone.as_uri()}", cwd=tmp_path)
    shutil.rmtree(clone)

    venv.create(environment)
    python = environment / "bin/python"
    run(*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl"), cwd=tmp_path)
    (packages,) = environment.glob("lib/*/site-packages")
    installed = {path.name for path in packages.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"torch_pypto", "torch_pypto_kernels"}
    # This lends torch and transformers. The editable install's own .pth file is not followed.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    question = "What is the capital of France?"
    command = [
        environment / "bin/torch-pypto",
        "generate",
        SMOLLM2,
        question,
        "--max-new-tokens=12",
    ]
    reply = json.loads(run(*command, "--json", cwd=tmp_path))
    assert "Paris" in reply["text"]
    assert (reply["layers_fused"], reply["executors"]) == (30, ["cpu"])
