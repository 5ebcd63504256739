"""Hold a conversation with a model."""

import argparse
import io
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch

from .. import ranks
from ..replies.stream import Stream
from . import loading, replying

_HELP = "Ctrl-C ends a reply, /clear starts over, and Ctrl-D or /exit leaves."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    parser.add_argument(
        "--max-new-tokens",
        type=loading.positive,
        default=sys.maxsize,
        metavar="N",
        help="of each reply; default: as many as the model has positions for",
    )
    replying.add_arguments(parser, "the model's own")


def _read() -> str | None:
    """The user's next line, or None at the end."""
    is_typed = sys.stdin.isatty()
    try:
        return input("> " if is_typed and sys.stdout.isatty() else "")
    except EOFError:
        return None
    except KeyboardInterrupt:
        if not is_typed:
            raise
        loading.note(f"\n{_HELP}")  # one that comes just after a reply must not lose it all
        return ""


@contextmanager
def _interruptible(stream: Stream) -> Iterator[None]:
    """Ctrl-C lets the step run to its end, so that the cache is one to continue from."""
    before = signal.getsignal(signal.SIGINT)
    if ranks.count() == 1:  # ranks would not all stop at the same token
        signal.signal(signal.SIGINT, lambda *_: setattr(stream, "is_interrupted", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


class _Conversation:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.messages = options, replying.opening(options)
        self.sampling, self.stops = replying.sampling(options), replying.stops(options)
        self.tokenizer = loading.load_tokenizer(options)
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{options.model} has no chat template: use `torch-pypto generate`")
        from ..._hf.patch import patch
        from ..replies.prefixes import Prefixes

        self.model = patch(loading.load_model(options), options.executor, options.strict)
        loading.end_with_the_turn(self.model, self.tokenizer)
        self.prefixes = Prefixes(self.model)

    def answer(self, said: str) -> str | None:
        """Returns why not, if the message cannot be taken."""
        from ..replies.prefixes import settled_tokens

        try:
            said = replying.as_text(said, "this message")
        except ValueError as error:
            return str(error)
        encode = partial(replying.encode, self.tokenizer, options=self.options)
        messages = [*self.messages, {"role": "user", "content": said}]
        prompt, limit = encode(messages), loading.positions(self.model.config)
        if not prompt:
            return f"the tokenizer of {self.options.model} makes no tokens of this message"
        if len(prompt) >= limit:
            return (
                f"with this message the conversation has {len(prompt):,} tokens, and the model "
                f"has {limit:,} positions: send a shorter one, or /clear"
            )
        settled = settled_tokens(prompt, messages, encode)
        most = min(self.options.max_new_tokens, limit - len(prompt))
        stream = Stream(self.tokenizer, len(prompt), self.stops, not self.options.json)
        with _interruptible(stream):
            with stream.running() as streaming:
                self.prefixes.generate(
                    prompt, settled, max_new_tokens=most, **streaming, **self.sampling
                )
            self.messages = [*messages, {"role": "assistant", "content": stream.text}]
            cached = self.prefixes.reused
            if self.options.json:
                print(
                    json.dumps(stream.figures(self.model) | {"cached_tokens": cached}), flush=True
                )
            else:
                loading.note(
                    f"[{cached} of {len(prompt)} tokens cached, {stream.summary(self.model)}]"
                )
        return None


@ranks.joined()
def run(options: argparse.Namespace) -> int:
    conversation, status = _Conversation(options), 0
    if options.seed is not None:
        torch.manual_seed(options.seed)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing keys)
        loading.note(_HELP)
    while (line := ranks.from_first(_read)) is not None and line.strip() != "/exit":
        if line.strip() == "/clear":
            conversation.messages = replying.opening(options)
        elif line.strip() and (problem := conversation.answer(line.rstrip("\r"))):
            loading.note(f"error: {problem}")
            status = int(not sys.stdin.isatty())
    return status
