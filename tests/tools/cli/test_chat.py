import io
import json
import signal
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.helpers import published
from tests.helpers.chats import MODELS, PLAIN, THINKING, chatting, continued, replied, saved
from tests.helpers.models import tiny
from torch_pypto._runtime import events


@pytest.fixture
def chat(cli, monkeypatch):
    def run(folder, typed, *options):
        typed = typed.encode() if isinstance(typed, str) else typed
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), "ascii"))
        done = cli("chat", folder, "--max-new-tokens=6", *options, "--json", parses=False)
        done.replies = list(map(json.loads, done.out.splitlines()))
        return done

    return run


def assert_replies(replies, plain, lines, count, template):
    messages = []
    for reply, line in zip(replies, lines, strict=True):
        messages.append({"role": "user", "content": line})
        assert reply["text"] == replied(plain, messages, count, template)
        messages.append({"role": "assistant", "content": reply["text"]})


@pytest.mark.parametrize(
    ("family", "count"),
    [("qwen3", 6), ("deepseek_v32", 6), ("deepseek_v4", 70), ("qwen3_5", 6)],  # 70 outlast a ring
)
def test_the_cache_is_kept_though_the_template_rewrites_replies(family, count, chat, tmp_path):
    plain, lines, fed = MODELS[family](), ["w7 w8 w9", "w10", "w11 w12"], []

    def count_tokens(launch, run):
        fed.append(len(launch.args[0]) * launch.contract.starts_layer)
        return run()

    with events.intercept(count_tokens):
        done = chat(saved(plain, tmp_path, THINKING), "\n".join(lines), f"--max-new-tokens={count}")
    assert_replies(done.replies, plain, lines, count, THINKING)
    layers = plain.config.num_hidden_layers
    assert [(x["layers_fused"], x["executors"]) for x in done.replies] == [(layers, ["cpu"])] * 3
    counts = [(x["prompt_tokens"], x["cached_tokens"]) for x in done.replies]
    assert counts == [(6, 0), (10, 5), (15, 9)]
    assert sum(fed) == layers * sum(prompt - cached + count - 1 for prompt, cached in counts)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_a_reply_that_stays_is_not_read_again(family, chat, tmp_path):
    template, plain = (
        PLAIN.replace("'w3'", "'w4' if m.role == 'assistant' else 'w3'"),
        MODELS[family](),
    )
    done = chat(saved(plain, tmp_path, template), "w7\nw8\n")
    assert_replies(done.replies, plain, ["w7", "w8"], 6, template)
    assert done.replies[1]["cached_tokens"] == 3 + 5


@pytest.mark.thorough
def test_a_model_with_a_vision_tower(chat, tmp_path, monkeypatch):
    # For this type, transformers reads any tokenizer.json as Qwen's.
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: chatting(THINKING))
    plain, lines = published.tiny("qwen3_5"), ["w7 w8 w9", "w10"]
    done = chat(saved(plain, tmp_path, THINKING), "\n".join(lines))
    assert done.status == 0, done.err
    assert_replies(done.replies, plain, lines, 6, THINKING)
    last = done.replies[1]
    assert (last["cached_tokens"], last["layers_fused"]) == (5, last["layers"])


def test_ctrl_c_ends_the_reply_and_keeps_the_conversation(chat, tmp_path):
    plain, heads, before = tiny(), [], signal.getsignal(signal.SIGINT)

    def interrupt(launch, run):
        heads.append(launch.contract.name == "lm_head")
        if heads[-1] and sum(heads) == 4:  # the first is that of the tokens that stay
            signal.raise_signal(signal.SIGINT)
        return run()

    with events.intercept(interrupt):
        done = chat(saved(plain, tmp_path), "w7\nw8\n")
    first, second = (reply["text"] for reply in done.replies)
    assert (done.status, first) == (0, continued(plain, "w3 w7 w4", 3))
    assert second == continued(plain, f"w3 w7 w3 {first} w3 w8 w4", 6)
    assert signal.getsignal(signal.SIGINT) is before


def test_it_samples_as_the_model_says(chat, tmp_path):
    plain = tiny()
    plain.generation_config.update(do_sample=True, temperature=3.0, top_k=7)
    folder, greedy = saved(plain, tmp_path), continued(plain, "w3 w7 w4", 6, do_sample=False)
    for options, arguments in (
        ([], {}),
        (["--top-k=0", "--top-p=0.5"], {"top_k": 0, "top_p": 0.5}),
    ):
        torch.manual_seed(3)
        expected = continued(plain, "w3 w7 w4", 6, **arguments)
        assert chat(folder, "w7", "--seed=3", *options).replies[0]["text"] == expected != greedy
    assert chat(folder, "w7", "--temperature=0").replies[0]["text"] == greedy


def test_no_think_stop_and_the_two_commands(chat, tmp_path):
    plain = tiny()
    whole = continued(plain, "w3 w7 w4 w6", 6)
    stop, typed = f" {whole.split()[3]}", "w7\n\n/clear\nw7\r\n/exit\nw8\n"
    done = chat(saved(plain, tmp_path, THINKING), typed, "--no-think", "--stop", stop)
    assert [reply["text"] for reply in done.replies] == [whole.partition(stop)[0]] * 2


def test_a_message_that_cannot_be_taken_leaves_the_conversation(chat, tmp_path):
    plain = tiny(max_position_embeddings=32)
    done = chat(saved(plain, tmp_path), b"w7\n" + b"w9 " * 30 + b"\ncaf\xe9\n" + "w8 é".encode())
    assert_replies(done.replies, plain, ["w7", "w8 é"], 6, PLAIN)
    too_long, undecodable = done.err.splitlines()[-2:]
    assert "41 tokens, and the model has 32 positions" in too_long
    assert (done.status, undecodable) == (1, "error: this message is not UTF-8")


def test_a_model_without_a_template(chat, tmp_path):
    done = chat(saved(tiny(), tmp_path, None), "w7")
    assert done.status == 1
    assert done.err.endswith("has no chat template: use `torch-pypto generate`\n")
