"""Stream a reply from a model."""

import argparse
import io
import json
import sys
import time
from collections import Counter
from typing import Any

import torch

from ..._ops.families import CONTRACTS
from ..._runtime import events
from . import loading, ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    parser.add_argument(
        "prompt", nargs="?", default=loading.DEFAULT_PROMPT, help="- reads standard input"
    )
    parser.add_argument("--system", help="a system message")
    parser.add_argument(
        "--raw", action="store_true", help="continue the prompt, with no chat template"
    )
    parser.add_argument("--max-new-tokens", type=loading.positive, default=256)
    parser.add_argument(
        "--temperature", type=float, default=0.0, help="default: 0, which is greedy"
    )
    parser.add_argument(
        "--compile", action="store_true", help="use the torch.compile backend, not patch"
    )
    parser.add_argument("--strict", action="store_true", help="fail if anything does not fuse")


def _prompt(given: str) -> str:
    try:
        prompt = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig").read() if given == "-" else given
    except UnicodeDecodeError:
        raise ValueError("standard input is not UTF-8") from None
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    return prompt


def _encode(tokenizer: Any, prompt: str, options: argparse.Namespace) -> Any:
    if options.raw or tokenizer.chat_template is None:
        if options.system:
            raise ValueError("--system needs a chat template, and none is in use")
        return tokenizer(prompt, return_tensors="pt")
    messages = [{"role": "system", "content": options.system}] if options.system else []
    messages.append({"role": "user", "content": prompt})
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )


def _fuse(model: Any, inputs: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    """Returns what `generate` needs besides the inputs."""
    from transformers import StaticCache

    from ..._hf import compat
    from ..._hf.patch import patch

    if not options.compile:
        patch(model, options.executor, options.strict)
        return {}
    loading.note("Compiling the prefill and the decode step.")
    model.compile(backend="pypto", options={"executor": options.executor, "strict": options.strict})
    size = inputs["input_ids"].shape[1] + options.max_new_tokens + 1

    def arguments() -> dict[str, Any]:
        return {
            compat.CACHE: StaticCache(config=model.config, max_cache_len=size),
            "disable_compile": True,
        }

    model.generate(**inputs, **arguments(), min_new_tokens=2, max_new_tokens=2)
    return arguments()


class _Clock:
    """A streamer that notes when each token arrives, and what ran to make the latest."""

    def __init__(self, record: events.Record, printer: Any) -> None:
        self.record, self.printer = record, printer
        self.times: list[float] = []  # the first is the prompt's
        self.layers = Counter[str]()

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        ran = [(CONTRACTS[op], executor) for op, executor in self.record.launches]
        starts = Counter(executor for op, executor in ran if op.starts_layer)
        ends = Counter(executor for op, executor in ran if op.ends_layer)
        self.layers = min(starts, ends, key=Counter.total)
        self.record.launches.clear()
        if self.printer is not None:
            self.printer.put(tokens)

    def end(self) -> None:
        if self.printer is not None:
            self.printer.end()


@ranks.joined()
def run(options: argparse.Namespace) -> int:
    if not 0 <= options.temperature < float("inf"):
        raise ValueError(f"--temperature must not be negative, and is {options.temperature}")
    prompt = ranks.from_first(lambda: _prompt(options.prompt))
    transformers = loading.import_transformers(options.model)
    model = loading.load_model(options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        options.model, trust_remote_code=options.trust_remote_code
    )
    encoded = _encode(tokenizer, prompt, options)
    inputs = {name: encoded[name].to(model.device) for name in ("input_ids", "attention_mask")}
    prompt_tokens = inputs["input_ids"].shape[1]
    if not prompt_tokens:
        raise ValueError(f"the prompt became no tokens: does {options.model} have a tokenizer?")
    needed = prompt_tokens + options.max_new_tokens
    if needed > (
        limit := getattr(model.config.get_text_config(), "max_position_embeddings", needed)
    ):
        raise ValueError(
            f"the prompt and --max-new-tokens need {needed:,} positions, "
            f"and the model has {limit:,}"
        )
    sampling = (
        {"do_sample": True, "temperature": options.temperature}
        if options.temperature
        else {"do_sample": False}
    )
    arguments = inputs | sampling | _fuse(model, inputs, options)
    printer = (
        None
        if options.json
        else transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    )
    with events.record() as record:
        clock = _Clock(record, printer)
        tokens = model.generate(**arguments, max_new_tokens=options.max_new_tokens, streamer=clock)

    start, first, *rest = clock.times
    first_ms, each_ms = (
        1e3 * (first - start),
        1e3 * (rest[-1] - first) / len(rest) if rest else None,
    )
    fused, layers = clock.layers.total(), model.config.get_text_config().num_hidden_layers
    if options.json:
        result = {
            "text": tokenizer.decode(tokens[0, prompt_tokens:], skip_special_tokens=True),
            "prompt_tokens": prompt_tokens,
            "new_tokens": 1 + len(rest),
            "first_token_ms": first_ms,
            "ms_per_token": each_ms,
            "layers": layers,
            "layers_fused": fused,
            "executors": list(clock.layers),
        }
        print(json.dumps(result))
        return 0
    pace = "" if each_ms is None else f", {each_ms:.1f} ms per token"
    where = f" on {' and '.join(clock.layers)}" if fused else ""
    loading.note(
        f"[first token in {first_ms:.0f} ms{pace}, {fused} of {layers} layers fused{where}]"
    )
    return 0
