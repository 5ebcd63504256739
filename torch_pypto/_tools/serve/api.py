"""The API's process: transformers' app behind the guard, on uvicorn."""

import socket
from multiprocessing.connection import Connection
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from transformers import AutoTokenizer
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState, freeze_garbage_collector

from .client import Client
from .guard import Guard, error_response, is_loopback
from .handlers import Chats, Completions

_MOST_CONNECTIONS = 1024  # which bounds the requests that wait
_SPARE_BYTES, _BYTES_A_TOKEN = 2**20, 16


async def _failed(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return error_response(error.status_code, error.detail)
    return error_response(400 if isinstance(error, ValueError) else 500, str(error))


class Server(uvicorn.Server):
    def __init__(self, client: Client, key: bytes | None, address: str) -> None:
        manager: Any = client
        unserved: Any = None  # the guard knows none of these handlers' routes
        state = GenerationState()
        app = build_server(
            manager, Chats(manager, state), Completions(manager, state), *[unserved] * 3
        )
        app.exception_handlers = dict.fromkeys((HTTPException, ValueError, RuntimeError), _failed)
        most_bytes = _SPARE_BYTES + _BYTES_A_TOKEN * client.served.context
        config = uvicorn.Config(
            Guard(app, key, is_loopback(address), most_bytes),
            ws="none",
            lifespan="off",
            proxy_headers=False,
            log_level="warning",
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self._client = client

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._client.shutdown()  # so that each open request is told, and none is waited for
        await super().shutdown(sockets)


def run(
    listener: socket.socket,
    key: bytes | None,
    trusts_code: bool,
    loaded: Connection,
    requests: Any,
    results: Any,
) -> None:
    """Starts once `loaded` has said what is served."""
    served = loaded.recv()
    tokenizer = AutoTokenizer.from_pretrained(served.name, trust_remote_code=trusts_code)
    tokenizer.model_max_length = 2**62  # or it would log each prompt that is refused for length
    requests.cancel_join_thread()  # the model's process may have stopped reading
    server = Server(Client(served, tokenizer, requests, results), key, listener.getsockname()[0])
    freeze_garbage_collector()
    server.run([listener])
