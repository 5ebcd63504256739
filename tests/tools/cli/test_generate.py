import io
import re
import shutil
import sys

import pytest
import tokenizers
import torch
import transformers

from tests.helpers.chats import continued
from tests.helpers.models import VOCAB, tiny, tokenizer


def eager(words):
    ids = tokenizer()(words, return_tensors="pt")["input_ids"]
    out = tiny("llama", torch.bfloat16).float().generate(ids, max_new_tokens=6)
    return tokenizer().decode(out[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture
def generate(cli, checkpoint):
    return lambda *more: cli("generate", checkpoint, *more, "--max-new-tokens=6", "--dtype=float32")


@pytest.mark.parametrize("options", [[], ["--compile"]])
def test_streams_the_reply_and_closes_with_figures(options, generate, tmp_path):
    done = generate("w7 w8", *options)
    assert (done.status, done.out) == (0, eager("w3 w7 w8 w4") + "\n")
    closing = r"\[first token in \d+ ms, [\d.]+ ms per token, 2 of 2 layers fused on cpu\]"
    assert re.fullmatch(closing, done.err.splitlines()[-1])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "words"), [(["--raw"], "w7 w8"), (["--system", "w9"], "w2 w9 w3 w7 w8 w4")]
)
def test_the_chat_template(options, words, generate):
    result = generate("w7 w8", "--json", *options).json
    assert (result["text"], result["new_tokens"], result["layers_fused"]) == (eager(words), 6, 2)


def test_sampling_is_repeatable_and_ends_at_a_stop(generate):
    plain = tiny("llama", torch.bfloat16).float()
    torch.manual_seed(5)
    words = continued(plain, "w3 w7 w4", 6, do_sample=True, top_k=30, top_p=0.9).split()
    result = generate(
        "w7", "--json", "--top-k=30", "--top-p=0.9", "--seed=5", "--stop", f" {words[2]} {words[3]}"
    ).json
    assert (result["text"], result["new_tokens"]) == (" ".join(words[:2]), 4)


def test_an_ascii_terminal_gets_the_whole_reply(cli, tmp_path, monkeypatch):
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"é{n}": n for n in range(VOCAB)}, "é1")
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tiny("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert (
        cli(
            "generate",
            tmp_path,
            "é7".encode().decode("ascii", "surrogateescape"),
            "--max-new-tokens=3",
        ).status
        == 0
    )
    assert (
        terminal.buffer.getvalue().decode()
        == continued(tiny("llama"), "w7", 3).replace("w", "\\xe9") + "\n"
    )


def test_a_prompt_as_windows_saves_it(generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfw7\r\nw8\r\n")))
    assert generate("-", "--json").json["text"] == eager("w3 w7 w8 w4")


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_prompt_in_another_encoding_is_refused(encoding, generate, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café".encode(encoding))))
    done = generate("-")
    assert (done.status, done.out, done.err) == (1, "", "error: standard input is not UTF-8\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "the prompt is empty"),
        (["w7", "--temperature=-1"], "--temperature"),
        (["w7", "--executor=sim", "--strict"], "take bfloat16 and float16"),
        (["w7", "--executor=sim", "--strict", "--compile"], "take bfloat16 and float16"),
        (["w7 " * 16384], "16,392 positions, and the model has 16,384"),
    ],
)
def test_an_error_is_one_line(arguments, cause, generate):
    done = generate(*arguments)
    assert (done.status, done.out) == (1, "")
    assert re.fullmatch(f"error: .*{cause}.*", done.err.splitlines()[-1])


def test_a_missing_or_damaged_checkpoint_is_named(cli, checkpoint, tmp_path):
    assert cli("generate", "./nowhere").err == "error: ./nowhere is not a folder\n"
    weights = shutil.copytree(checkpoint, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    done = cli("generate", "copy")
    assert done.status == 1
    assert "cut short" in done.err
