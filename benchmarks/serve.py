"""Tokens a second and time to the first token beside `transformers serve`, and memory over time."""

import argparse
import http.client
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_PLAIN = [str(Path(sys.executable).with_name("transformers")), "serve", "--device=cpu"]
CONTENDERS = {
    "torch-pypto": [sys.executable, "-m", "torch_pypto", "serve", "--device=cpu", "--strict"],
    "transformers": _PLAIN,
    # Unless it is given sizes, it takes most of the host's memory.
    "transformers-batching": [
        *_PLAIN,
        *("--continuous-batching", "--cb-num-blocks=128", "--cb-max-batch-tokens=256"),
    ],
}
_numbers = itertools.count()  # no two prompts are the same


class Reply(NamedTuple):
    first_seconds: float
    tokens: int


def _connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port))


@contextmanager
def running(command: list[str], model: str) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, model, "--host=127.0.0.1", f"--port={port}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
    ):
        try:
            while server.poll() is None:
                with suppress(ConnectionError), _connect(port) as connection:
                    connection.request("GET", "/health")
                    connection.getresponse()
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                sys.exit(log.read())
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def ask(port: int, path: str, body: dict[str, Any]) -> Reply:
    """OpenAI's client would take a good part of the cores that the server runs on."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    start, first, tokens = time.perf_counter(), None, 0
    with _connect(port) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if first is None and (b'"content"' in line or b'"text"' in line):
                first = time.perf_counter() - start
            if b'"completion_tokens"' in line:
                tokens = json.loads(line.removeprefix(b"data: "))["usage"]["completion_tokens"]
    if not tokens:
        raise RuntimeError(f"a request failed: {line!r}")
    return Reply(first or time.perf_counter() - start, tokens)


def speed(port: int, clients: int, options: argparse.Namespace) -> tuple[float, float]:
    """Tokens a second, and the median seconds to the first, when all clients ask at once."""

    def story(_: int) -> Reply:
        asked = f"Write a long story about a lighthouse keeper and {next(_numbers)} ships."
        body = {"messages": [{"role": "user", "content": asked}], "max_tokens": options.tokens}
        return ask(port, "/v1/chat/completions", body | options.fields)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(story, range(clients)))
    rate = sum(reply.tokens for reply in replies) / (time.perf_counter() - start)
    return rate, statistics.median(reply.first_seconds for reply in replies)


def memory(port: int, server: psutil.Process, requests: int) -> Iterator[float]:
    """Resident MB of all the server's processes, after each fifth of the requests."""

    def short(number: int) -> Reply:
        body = {"prompt": f"{next(_numbers)}:" + " and" * (number % 8), "temperature": 1.0}
        return ask(port, "/v1/completions", body | {"max_tokens": 1 + number % 5})

    with ThreadPoolExecutor(16) as pool:
        for _ in range(5):
            list(pool.map(short, range(requests // 5)))
            yield sum(x.memory_info().rss for x in (server, *server.children(True))) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--clients", nargs="*", type=int, default=[1, 16])
    parser.add_argument("--tokens", type=int, default=64, help="of a reply")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fields", type=json.loads, default={}, help="more of a request, as JSON")
    parser.add_argument("--requests", type=int, default=1000, help="over which memory is watched")
    options = parser.parse_args()
    print(f"{'server':<24}{'clients':>8}{'tokens/s':>10}{'first token, ms':>17}")
    for name in options.contenders:
        with running(CONTENDERS[name], options.model) as (port, server):
            speed(port, 1, options)
            for clients in options.clients:
                rounds = [speed(port, clients, options) for _ in range(options.rounds)]
                rate, first = map(statistics.median, zip(*rounds, strict=True))
                print(f"{name:<24}{clients:>8}{rate:>10.1f}{1e3 * first:>17.0f}", flush=True)
            if name == "torch-pypto" and options.requests:
                sizes = ", ".join(f"{size:,.0f}" for size in memory(port, server, options.requests))
                print(f"  MB after each {options.requests // 5} requests: {sizes}", flush=True)


if __name__ == "__main__":
    main()
