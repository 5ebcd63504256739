"""Stream a reply from a model."""

import argparse
import io
import json
import sys
from typing import Any

import torch

from .. import ranks
from ..replies.stream import Stream
from . import loading, replying


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    parser.add_argument(
        "prompt", nargs="?", default=loading.DEFAULT_PROMPT, help="- reads standard input"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    parser.add_argument(
        "--max-new-tokens", type=loading.positive, default=256, metavar="N", help="default: 256"
    )
    replying.add_arguments(parser, "0, or with --top-k or --top-p the model's")
    parser.add_argument(
        "--compile", action="store_true", help="use the torch.compile backend, not patch"
    )


def _prompt(given: str) -> str:
    try:
        prompt = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read() if given == "-" else given
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8") from None
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    return replying.as_text(prompt, "the prompt")


def _encode(tokenizer: Any, prompt: str, options: argparse.Namespace) -> list[int]:
    if options.raw or tokenizer.chat_template is None:
        if options.system or options.no_think:
            flag = "--system" if options.system else "--no-think"
            raise ValueError(f"{flag} needs a chat template, and none is in use")
        return tokenizer(prompt)["input_ids"]
    messages = [*replying.opening(options), {"role": "user", "content": prompt}]
    return replying.encode(tokenizer, messages, options)


def _fuse(model: Any, inputs: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    """Returns what `generate` needs besides the inputs."""
    from transformers import StaticCache

    from ..._hf import compat
    from ..._hf.patch import patch

    if not options.compile:
        patch(model, options.executor, options.strict)
        return {}
    model.compile(backend="pypto", options={"executor": options.executor, "strict": options.strict})
    size = inputs["input_ids"].shape[1] + options.max_new_tokens + 1

    def arguments() -> dict[str, Any]:
        return {
            compat.CACHE: StaticCache(config=model.config, max_cache_len=size),
            "disable_compile": True,
        }

    with loading.working("Compiling the prefill and the decode step"):
        model.generate(**inputs, **arguments(), min_new_tokens=2, max_new_tokens=2)
    return arguments()


@ranks.joined()
def run(options: argparse.Namespace) -> int:
    sampling, stops = replying.sampling(options) or {"do_sample": False}, replying.stops(options)
    prompt = ranks.from_first(lambda: _prompt(options.prompt))
    tokenizer, model = loading.load_tokenizer(options), loading.load_model(options)
    tokens = _encode(tokenizer, prompt, options)
    if not options.raw:
        loading.end_with_the_turn(model, tokenizer)
    if not tokens:
        raise ValueError(f"the tokenizer of {options.model} makes no tokens of the prompt")
    if (needed := len(tokens) + options.max_new_tokens) > (
        limit := loading.positions(model.config)
    ):
        raise ValueError(
            f"the prompt and --max-new-tokens need {needed:,} positions, "
            f"and the model has {limit:,}"
        )
    ids = torch.tensor([tokens], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    arguments = inputs | sampling | _fuse(model, inputs, options)
    if options.seed is not None:
        torch.manual_seed(options.seed)
    stream = Stream(tokenizer, len(tokens), stops, prints=not options.json)
    with stream.running() as streaming:
        model.generate(**arguments, **streaming, max_new_tokens=options.max_new_tokens)
    if options.json:
        print(json.dumps(stream.figures(model)))
    else:
        loading.note(f"[{stream.summary(model)}]")
    return 0
