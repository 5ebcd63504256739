"""Serve a model through OpenAI's API."""

import argparse
import atexit
import json
import multiprocessing
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .. import ranks
from . import loading

if TYPE_CHECKING:
    from ..serve.engine import Engine

_KEY_VARIABLE = "TORCH_PYPTO_API_KEY"
_TRANSFORMERS = "5.27"  # the server builds on classes that transformers does not keep stable
_GRACE_SECONDS = 2


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    loading.add_strict_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 is any free one")
    parser.add_argument(
        "--api-key", metavar="KEY", help=f"that requests must send; default: ${_KEY_VARIABLE}"
    )
    parser.add_argument(
        "--max-batch",
        type=loading.positive,
        default=32,
        metavar="N",
        help="requests in a step; default: 32",
    )
    parser.add_argument(
        "--cache-tokens",
        type=loading.positive,
        metavar="N",
        help="that all running requests share; default: as memory allows",
    )


def _key(options: argparse.Namespace) -> bytes | None:
    key = os.environ.get(_KEY_VARIABLE) if options.api_key is None else options.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
        raise ValueError("the API key must be one or more ASCII characters, with no space")
    return None if key is None else key.encode()


def _check_packages(name: str) -> None:
    way_out = "install torch_pypto's `serve` extra"
    for package in ("transformers", "fastapi", "uvicorn", "openai"):
        if find_spec(package) is None:
            raise ImportError(f"serve needs {package}: {way_out}")
    if not (version := loading.import_transformers(name).__version__).startswith(_TRANSFORMERS):
        raise ImportError(f"serve needs transformers {_TRANSFORMERS}, not {version}: {way_out}")


@contextmanager
def _bound(host: str, port: int) -> Iterator[socket.socket]:
    """Before the model loads, so that a taken port is known at once."""
    with ExitStack() as stack:
        try:
            family, kind, protocol, _, address = socket.getaddrinfo(
                host, port, type=socket.SOCK_STREAM
            )[0]
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError as error:
            raise OSError(
                f"cannot listen on {host}, port {port}: {error.strerror}; "
                "give another --host or --port"
            ) from None
        yield listener


def _api(*arguments: Any) -> None:
    from transformers.cli.serving.utils import run_until_parent_exits

    from ..serve import api

    run_until_parent_exits(api.run, *arguments)


def _engine(options: argparse.Namespace, results: Any) -> "Engine":
    from transformers.cli.serving import utils

    from ..._hf.patch import patch
    from ..serve.engine import Engine

    if not hasattr(tokenizer := loading.load_tokenizer(options), "backend_tokenizer"):
        raise ValueError(f"serve needs a tokenizer.json, and {options.model} has none")
    model = patch(loading.load_model(options), options.executor, options.strict)
    loading.end_with_the_turn(model, tokenizer)
    utils.set_torch_threads_for_serving(model.device)
    limits = loading.positions(model.config), options.max_batch, options.cache_tokens
    utils.freeze_garbage_collector()
    return Engine(model, options.model, *limits, results)


def _announce(engine: "Engine", listener: socket.socket, options: argparse.Namespace) -> None:
    from ..serve.guard import is_loopback

    host, port = listener.getsockname()[:2]
    url, context = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1", engine.served.context
    if _key(options) is None and not is_loopback(host):
        loading.note(f"warning: anyone who reaches {host} can use this server: give --api-key")
    if options.json:
        about = {"model": options.model, "url": url, "context": context}
        about |= {"batched": engine.served.is_batched, **engine.fused._asdict()}
        print(json.dumps(about), flush=True)
        return
    manner = f"continuous batching of up to {options.max_batch} requests"
    if engine.why_single is not None:
        manner = f"one request at a time, as {engine.why_single}"
    how = f"{engine.fused}; {context:,} tokens of context; {manner}"
    loading.note(f"Serving {options.model} at {url}: {how}.")


def _end(process: Any) -> None:
    process.terminate()
    process.join(_GRACE_SECONDS)
    process.kill()
    process.join()


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _lead(options: argparse.Namespace, stack: ExitStack) -> "Engine":
    """Serves until a signal comes."""
    key, listener = _key(options), stack.enter_context(_bound(options.host, options.port))
    context = multiprocessing.get_context("spawn")
    requests, results, (reader, writer) = context.Queue(), context.Queue(), context.Pipe(False)
    results.cancel_join_thread()  # the API's process may have stopped reading
    arguments = listener, key, options.trust_remote_code, reader, requests, results
    process = context.Process(target=_api, args=arguments, name="api", daemon=True)
    # Ctrl-C reaches the child too, which inherits this while it starts.
    stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
    process.start()
    stack.callback(_end, process)
    stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    _on_signals(signal.default_int_handler)
    engine, signals = _engine(options, results), list[int]()
    stack.callback(engine.runner.stop)
    stack.callback(_end, process)  # first, or a reply that the runner cuts short would look whole
    _on_signals(lambda number, _: signals.append(number))
    listener.listen(socket.SOMAXCONN)
    _announce(engine, listener, options)
    writer.send(engine.served)
    engine.lead(requests, lambda: not signals and process.is_alive())
    if not signals:
        raise RuntimeError(f"the process that handles HTTP has ended, with {process.exitcode}")
    return engine


@ranks.joined()
def run(options: argparse.Namespace) -> int:
    _check_packages(options.model)
    if not ranks.is_first():
        engine = _engine(options, None)
        _on_signals(signal.SIG_IGN)  # the first rank says when to stop
        engine.follow()
        return 0
    with ExitStack() as stack:
        engine = _lead(options, stack)
    if not engine.runner.has_stopped(_GRACE_SECONDS):
        atexit._run_exitfuncs()
        os._exit(0)  # a long step cannot be interrupted
    return 0
