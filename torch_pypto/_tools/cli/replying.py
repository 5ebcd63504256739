"""The arguments that `generate` and `chat` share."""

import argparse
import math
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from . import loading


def _number(kind: type, least: float, most: float, wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


def add_arguments(parser: argparse.ArgumentParser, default_temperature: str) -> None:
    whole = _number(int, 0, 2**64 - 1, "a whole number of 0 or more")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help=f"0 is greedy; default: {default_temperature}",
    )
    parser.add_argument(
        "--top-k", type=whole, metavar="K", help="sample among the K likeliest tokens; 0 is all"
    )
    parser.add_argument(
        "--top-p",
        type=_number(float, 0, 1, "a number from 0 to 1"),
        metavar="P",
        help="sample among the likeliest tokens that add up to P",
    )
    parser.add_argument("--seed", type=whole, help="makes sampling repeatable")
    parser.add_argument(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="end a reply before this text; may be repeated",
    )
    parser.add_argument(
        "--no-think", action="store_true", help="have a reasoning model answer at once"
    )
    loading.add_strict_argument(parser)


def as_text(given: str, what: str) -> str:
    """In an ASCII locale Python passes other bytes on as surrogates, which no tokenizer takes."""
    try:
        return given.encode("utf-8", "surrogateescape").decode()
    except UnicodeError:
        raise ValueError(f"{what} is not UTF-8") from None


def stops(options: argparse.Namespace) -> list[str]:
    if "" in options.stop:
        raise ValueError("--stop is empty, which would end every reply at once")
    return [as_text(each, "--stop") for each in options.stop]


def sampling(options: argparse.Namespace) -> dict[str, Any]:
    """Arguments of `generate`. What they leave out is up to the model's `generation_config`."""
    if options.temperature == 0:
        return {"do_sample": False}
    if options.temperature is not None and not 0 < options.temperature < math.inf:
        raise ValueError(f"--temperature must be 0 or more, and is {options.temperature}")
    given = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p")}
    given = {name: value for name, value in given.items() if value is not None}
    return given | {"do_sample": True} if given else {}


def opening(options: argparse.Namespace) -> list[dict[str, Any]]:
    if not options.system:
        return []
    return [{"role": "system", "content": as_text(options.system, "--system")}]


def encode(tokenizer: Any, messages: list[dict[str, Any]], options: argparse.Namespace) -> Any:
    # Qwen's templates read the first name, and DeepSeek's the second.
    switches = {"enable_thinking": False, "thinking": False} if options.no_think else {}
    try:
        return tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, **switches
        )["input_ids"]
    except TemplateError as error:
        raise ValueError(f"the chat template of {options.model} failed: {error}") from error
