import queue
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import openai
import pytest

from tests.helpers.chats import chatting
from tests.helpers.models import tiny
from torch_pypto import patch
from torch_pypto._tools.serve.api import Server
from torch_pypto._tools.serve.client import Client
from torch_pypto._tools.serve.engine import Engine


@contextmanager
def running(model, tokenizer=None, key=None, max_batch=8, cache_tokens=2048, strict=True):
    """The command's two processes, as threads, on a port of their own."""
    requests, results = queue.Queue(), queue.Queue()
    engine = Engine(patch(model, strict=strict), "tiny", 16384, max_batch, cache_tokens, results)
    client = Client(engine.served, tokenizer or chatting(), requests, results)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server, port = Server(client, key, "127.0.0.1"), listener.getsockname()[1]
        http = threading.Thread(target=server.run, args=([listener],))
        lead = threading.Thread(target=engine.lead, args=(requests, http.is_alive))
        http.start(), lead.start()
        try:
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120) as api:
                yield SimpleNamespace(api=api, port=port, engine=engine)
        finally:
            server.should_exit = True
            lead.join()
            engine.runner.stop()
            assert engine.runner.has_stopped(60)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(running(*args, **kwargs))


@pytest.fixture(scope="module")
def batched():
    with running(tiny("llama")) as server:
        yield server


@pytest.fixture(scope="module")
def single():
    with running(tiny("llama"), max_batch=1) as server:
        yield server


@pytest.fixture(params=["batched", "single"])
def server(request):
    return request.getfixturevalue(request.param)
