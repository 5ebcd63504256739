"""What OpenAI's own client gets."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tokenizers
import torch
import transformers

from tests.helpers import published
from tests.helpers.chats import MODELS, THINKING, chatting, continued, replied
from tests.helpers.checkpoints import WRITERS
from tests.helpers.models import tiny
from torch_pypto import from_pretrained
from torch_pypto._runtime import events

PLAIN = tiny("llama")


def user(text):
    return [{"role": "user", "content": text}]


def ask(server, messages, stream=False, **fields):
    """The reply, why it ended, and its tokens."""
    create, fields = server.api.chat.completions.create, {"max_tokens": 12} | fields
    if not stream:
        done = create(model="tiny", messages=messages, **fields)
        choice = done.choices[0]
        return choice.message.content, choice.finish_reason, done.usage.completion_tokens
    usage = {"include_usage": True}
    *chunks, last = create(
        model="tiny", messages=messages, stream=True, stream_options=usage, **fields
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def at_once(function, *arguments):
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(function, *arguments))


def test_eight_at_once_get_the_plain_models_replies(server, ran):
    asked = [user(f"w{7 + n} " * (1 + 40 * n)) for n in range(8)]
    got = at_once(lambda messages, stream: ask(server, messages, stream), asked, [False, True] * 4)
    assert got == [(replied(PLAIN, messages, 12), "length", 12) for messages in asked]
    assert {("prefill_layer", "cpu"), ("decode_layer", "cpu")} <= set(ran.launches)
    assert ran.refusals == []
    is_shared = ran.launches.count(("lm_head", "cpu")) < 8 * 12
    assert is_shared == server.engine.served.is_batched


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_and_the_list_of_models(server):
    create, expected = server.api.completions.create, continued(PLAIN, "w7 w8", 16)
    assert create(model="tiny", prompt="w7 w8").choices[0].text == expected
    chunks = create(model="tiny", prompt=["w7 w8"], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [(x.id, x.max_model_len) for x in server.api.models.list()] == [("tiny", 2048)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_may_begin_and_end_inside_tokens(server, stream):
    whole = replied(PLAIN, user("w7"), 4)
    stop = whole[len(" ".join(whole.split()[:3])) - 1 :][:3]
    text, why, _ = ask(server, user("w7"), stream, stop=["never", stop], max_tokens=4)
    assert (text, why) == (whole[: whole.index(stop)], "stop")


def test_a_seed_gives_one_reply_in_any_company(batched, single):
    def sampled(server, seed):
        return ask(server, user("w7"), temperature=1.5, top_p=0.9, seed=seed)[0]

    alone = [sampled(single, seed) for seed in range(4)]
    assert at_once(sampled, [batched] * 8, [0, 1, 2, 3] * 2) == alone * 2
    assert len({*alone, sampled(batched, None), sampled(batched, None)}) == 6


def test_penalties_and_bias(server):
    penalised = ask(server, user("w7"), max_tokens=30, extra_body={"repetition_penalty": 1.5})
    assert penalised[0] == continued(PLAIN, "w3 w7 w4", 30, repetition_penalty=1.5)
    assert ask(server, user("w7"), max_tokens=3, logit_bias={"9": 100})[0] == "w9 w9 w9"


def test_the_models_own_settings_are_the_defaults(serve):
    model, greedy = tiny("llama"), replied(PLAIN, user("w7"), 12).split()
    model.generation_config.update(
        do_sample=True, temperature=50.0, eos_token_id=int(greedy[3][1:])
    )
    server = serve(model)
    assert ask(server, user("w7"), temperature=0)[1:] == ("stop", 1 + greedy.index(greedy[3]))
    assert ask(server, user("w7"), seed=0)[0].split()[:3] != greedy[:3]


def test_a_reply_ends_with_the_context_and_a_longer_prompt_is_refused(server):
    assert ask(server, user("w7 " * 2043), max_tokens=10**9)[1:] == ("length", 3)
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="too long: it has 2,048 tokens"):
            ask(server, user("w7 " * 2046), stream)


@pytest.mark.thorough
def test_requests_wait_for_a_full_cache(serve):
    server, asked = (
        serve(tiny("llama"), cache_tokens=384),
        [user(f"w{n} " * 120) for n in range(7, 13)],
    )
    got = at_once(lambda messages: ask(server, messages, stream=True)[0], asked)
    assert got == [replied(PLAIN, messages, 12) for messages in asked]


def test_an_evicted_request_goes_on_when_the_other_is_dropped(serve):
    server, messages = serve(tiny("llama"), cache_tokens=256), user("w8 " * 120)
    runner, create = server.engine.runner, server.api.chat.completions.create
    scheduler, steps = runner.manager.batch_processor.scheduler, threading.Semaphore(0)

    def one_at_a_time(launch, run):
        assert launch.contract.name != "lm_head" or steps.acquire(timeout=60)
        return run()

    with events.intercept(one_at_a_time):
        streams = [
            create(model="tiny", messages=x, stream=True, max_tokens=40)
            for x in (messages, messages)
        ]
        wait_until(lambda: len(runner.active_requests) == 2)
        wait_until(lambda: scheduler.block_new_requests or (not steps._value and steps.release()))
        [running] = map(int, scheduler.active_requests)
        streams.pop(running).close()
        wait_until(lambda: running not in runner.active_requests)
        steps.release(100)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in streams[0])
    assert text == replied(PLAIN, messages, 40)


def test_a_dropped_stream_frees_its_pages_and_its_turn(server, ran):
    with server.api.chat.completions.create(
        model="tiny", messages=user("w7"), stream=True
    ) as chunks:
        next(chunks), next(chunks)
    runner = server.engine.runner
    wait_until(lambda: runner.state()[:2] == (0, 0))
    assert ask(server, user("w8"))[0] == replied(PLAIN, user("w8"), 12)
    assert ran.launches.count(("lm_head", "cpu")) < 1000  # of the 2,045 that it had room for
    if server.engine.served.is_batched:
        assert not runner.manager.batch_processor.cache.layer_to_allocator[0].block_table


@pytest.mark.parametrize(
    ("family", "why_single"),
    [
        ("qwen3_moe", None),
        ("sliding", "its layers would not fuse in transformers' batches"),
        ("deepseek_v3", "its layers would not fuse in transformers' batches"),
        ("deepseek_v32", "transformers cannot batch deepseek_v32"),
        ("deepseek_v4", "transformers cannot batch deepseek_v4"),
        ("qwen3_5", "transformers cannot batch qwen3_5_text"),
    ],
)
def test_each_family_is_served_fused(family, why_single, serve):
    plain, server = MODELS[family](), serve(MODELS[family](), chatting(THINKING))
    engine, messages = server.engine, user("w7 w8 w9")
    assert (engine.why_single, engine.fused.executors) == (why_single, ["cpu"])
    assert engine.fused.layers_fused == plain.config.num_hidden_layers
    for turn in range(2):
        text = ask(server, messages, stream=bool(turn), max_tokens=6)[0]
        assert text == replied(plain, messages, 6, THINKING)
        messages += [{"role": "assistant", "content": text}, *user("w10")]
    assert why_single is None or engine.runner.prefixes.reused == 5  # all before its reply


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "writer"), [("qwen3_5", "fp8"), ("qwen3_vl", None)])
def test_a_published_checkpoint_with_a_vision_tower_is_served_as_text(
    name, writer, serve, tmp_path
):
    oracle = published.write(name, tmp_path, WRITERS.get(writer), "language_model")
    server = serve(from_pretrained(tmp_path, dtype=torch.float32), chatting(THINKING))
    messages, fused = user("w7 w8 w9"), server.engine.fused
    assert (fused.layers_fused, fused.executors) == (fused.layers, ["cpu"])
    assert server.engine.served.is_batched == (name == "qwen3_vl")
    for _ in range(2):
        texts = [x[0] for x in at_once(ask, [server] * 2, [messages] * 2, [False, True])]
        assert texts == [replied(oracle, messages, 12, THINKING)] * 2
        messages += [{"role": "assistant", "content": texts[0]}, *user("w10")]


def test_a_model_that_does_not_fuse_is_served_too(serve):
    config = transformers.GPT2Config(
        vocab_size=160, n_embd=32, n_layer=1, n_head=2, bos_token_id=None, eos_token_id=None
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    expected = replied(model, user("w7"), 12)
    with pytest.warns(match="GPT2"):
        server = serve(model, strict=False)
    assert (ask(server, user("w7"))[0], server.engine.fused.layers_fused) == (expected, 0)


def test_reasoning_and_tool_calls_are_told_apart(serve):
    call = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
    pieces = ["<think>", "hm", "</think>", "\n\nWell", call, "<|im_end|>"]
    vocabulary = {text: n for n, text in enumerate(["<|im_start|>assistant\n", *pieces])}
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(vocabulary, "<|im_start|>assistant\n")
    )
    backend.decoder = tokenizers.decoders.Fuse()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="?")
    model = tiny(eos_token_id=len(pieces))
    for name, parameter in model.named_parameters():  # so that token n + 1 follows token n
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            parameter.zero_()
    model.model.embed_tokens.weight.copy_(torch.eye(160, 96))
    model.lm_head.weight.copy_(torch.eye(160, 96).roll(1, 0))
    create = serve(model, words).api.chat.completions.create
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    [choice] = create(model="tiny", messages=user("?"), tools=tools, stop=["hm", "\n"]).choices
    said, [called] = choice.message, choice.message.tool_calls
    assert (said.reasoning_content, said.content, choice.finish_reason) == (
        "hm",
        "Well",
        "tool_calls",
    )
    assert (called.function.name, called.function.arguments) == ("add", '{"a": 1}')
    result = {"role": "tool", "tool_call_id": called.id, "content": "2"}
    again = create(model="tiny", messages=[*user("?"), said.model_dump(), result], stream=True)
    deltas = [chunk.choices[0].delta for chunk in again]
    assert [x.function.name for delta in deltas for x in delta.tool_calls or ()] == ["add"]
