"""What is refused. Every address and file here is the test's own."""

import http.client
import json
import socket
from contextlib import closing

import openai
import pytest

from tests.helpers.chats import chatting, saved
from tests.helpers.models import tiny

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
GOOD = {"model": "tiny", "messages": [{"role": "user", "content": "w7"}], "max_tokens": 1}


def send(server, path=CHAT, body=GOOD, **headers):
    """The status, and the error's message or else the whole body."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, text if response.status == 200 else json.loads(text)["error"]["message"]


def saying(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"messages": [', 400, "not valid JSON"),
        (b"", 400, "not valid JSON"),
        (b"\xff", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b"[]", 400, "the body: Input should be an object"),
        (b" " * 2**21, 413, "too large"),
        ([b" " * 2**16] * 32, 413, "too large"),  # in chunks, with no length
        (GOOD | {"model": "other"}, 404, "'other' is not served here: ask for 'tiny'"),
        (GOOD | {"messages": []}, 400, "messages"),
        (GOOD | saying("\ud800"), 400, "not valid JSON"),
        (GOOD | saying(7), 400, "messages.0.content"),
        (GOOD | {"temperature": float("nan")}, 400, "temperature"),
        (GOOD | {"temperature": -1}, 400, "temperature"),
        (GOOD | {"max_tokens": 0}, 400, "max_tokens"),
        (GOOD | {"n": 2}, 400, "n: Input should be 1"),
        (GOOD | {"stop": ""}, 400, "stop"),
        (GOOD | {"response_format": {"type": "json_object"}}, 400, "response_format"),
        (GOOD | {"logit_bias": {"160": 1}, "stream": True}, 400, "logit_bias has token 160"),
    ],
    ids=lambda each: repr(each)[-30:],
)
def test_a_bad_request_is_told_why_and_the_next_is_served(body, status, cause, batched):
    got, message = send(batched, body=body)
    assert got == status and cause in message
    assert send(batched)[0] == 200


def test_an_empty_prompt(batched):
    assert send(batched, COMPLETIONS, {"prompt": " "}) == (400, "the prompt is empty")


def test_extreme_settings_leave_the_batch_running(batched):
    extremes = {
        "temperature": [1e-300, 2e-5, 100],
        "top_p": [0],
        "top_k": [-1, 10**30],
        "min_p": [1],
    }
    for name, values in extremes.items():
        for value in values:
            assert send(batched, body=GOOD | {name: value, "seed": -(10**30)})[0] == 200


def test_a_stream_ends_with_its_mark(batched):
    assert send(batched, body=GOOD | {"stream": True})[1].endswith("\n\ndata: [DONE]\n\n")


def test_a_template_that_refuses_and_a_token_beyond_the_model(serve):
    words = chatting("{{ messages[1].content.split()[0] }}")
    words.add_tokens("extra")
    server = serve(tiny(), words)
    status, message = send(server)
    assert status == 400 and "chat template refuses" in message
    refusal = 400, "the prompt has token 160, and the model has 160"
    assert send(server, COMPLETIONS, {"prompt": "extra"}) == refusal


def test_no_request_makes_it_fetch_or_read(batched, tmp_path):
    folder, ran = saved(tiny(), tmp_path), tmp_path / "ran"
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(f"open({str(ran)!r}, 'w')")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/picture.png"
        for place in (url, str(folder / "config.json")):
            for kind in ("image_url", "video_url", "audio_url", "file"):
                status, message = send(batched, body=saying([{"type": kind, kind: {"url": place}}]))
                assert status == 400 and f"not '{kind}'" in message
        for field in (
            {"generation_config": json.dumps({"custom_generate": str(folder)})},
            {"chat_template_kwargs": {"chat_template": "w7"}},
        ):
            status, message = send(batched, body=GOOD | field)
            assert status == 400 and "is not a field that this server takes" in message
        assert send(batched, body=GOOD | {"model": str(folder)})[0] == 404
        for path in ("/load_model", "/reset", "/v1/audio/transcriptions", "/v1/responses"):
            assert send(batched, path, {"model": str(folder)})[0] == 404
        assert send(batched, "/docs", None)[0] == 404
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert not ran.exists()


def test_a_web_page_cannot_use_a_server_without_a_key(batched):
    for host in ("localhost", f"localhost:{batched.port}", "[::1]:80"):
        assert send(batched, Host=host)[0] == 200
    for host in ("pages.invalid", "localhost.invalid", "127.0.0.1.invalid", "["):
        status, message = send(batched, Host=host)
        assert status == 403 and "Host" in message
    for origin in ("http://pages.invalid", "null"):
        status, message = send(batched, Origin=origin)
        assert status == 403 and "Origin" in message


def test_the_key(serve):
    server = serve(tiny(), key=b"right")
    with pytest.raises(openai.AuthenticationError, match="API key is missing or wrong"):
        server.api.models.list()
    for given in ("", "Bearer", "Bearer righ", "Bearer right2", "Basic right", "Bearer \xe9"):
        assert send(server, Authorization=given)[0] == 401
    assert send(server, "/unknown")[0] == 401
    assert send(server, Authorization="Bearer right", Host="proxy.invalid")[0] == 200
    assert send(server, "/health", None)[0] == 200
