"""The command itself. What it answers is tested in tests/tools/serve."""

import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import openai
import psutil
import pytest

from tests.helpers.chats import MODELS, replied, saved

ASKED = [{"role": "user", "content": "w7 w8"}]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--standalone",
    "--local-addr=127.0.0.1",
]


@contextmanager
def started(folder, *launcher):
    command = [*launcher, "-m", "torch_pypto", "serve", folder, "--port=0", "--api-key=key"]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = []
            while (line := server.stderr.readline()) and not line.startswith("Serving"):
                lines.append(line)
            assert line, "".join(lines)
            url = re.search(r"http://127\.0\.0\.1:\d+/v1", line)[0]
            yield server, line, openai.OpenAI(base_url=url, api_key="key", max_retries=0)
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*(top := psutil.Process(server.pid)).children(True), top]:
                    process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "launcher", "manner"),
    [
        ("qwen3", [], "continuous batching"),
        pytest.param("qwen3_5", [], "one request at a time", marks=pytest.mark.thorough),
        pytest.param("qwen3", TORCHRUN, "continuous batching", marks=pytest.mark.thorough),
        pytest.param("deepseek_v32", TORCHRUN, "one request at a time", marks=pytest.mark.thorough),
    ],
)
def test_it_serves_until_sigterm(family, launcher, manner, tmp_path):
    plain = MODELS[family]()
    layers = plain.config.num_hidden_layers
    with started(saved(plain, tmp_path), *launcher) as (server, line, api):
        assert f"{layers} of {layers} layers fused on cpu" in line and manner in line
        create = api.chat.completions.create
        with create(model=str(tmp_path), messages=ASKED, stream=True) as dropped:
            next(dropped), next(dropped)
        reply = create(model=str(tmp_path), messages=ASKED, max_tokens=6)
        assert reply.choices[0].message.content == replied(plain, ASKED, 6)

        chunks = create(model=str(tmp_path), messages=ASKED, stream=True)
        next(chunks), next(chunks)
        server.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError):
            list(chunks)
        rest = server.communicate(timeout=60)[1]  # which returns once no child holds the pipe
        assert launcher or (server.returncode, rest) == (0, "")


def test_a_port_that_is_taken_and_an_empty_key(cli, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("serve", checkpoint, f"--port={port}")
        assert done.status == 1
        assert re.fullmatch(f"error: cannot listen on 127.0.0.1, port {port}: .*\n", done.err)
        assert "the API key must be" in cli("serve", checkpoint, f"--port={port}", "--api-key=").err
