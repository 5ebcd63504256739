"""The arguments that name a model, and loading it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..._executors.ascend.pypto import calculator, package
from ..._runtime.choice import NAMES
from ..._runtime.progress import elapsed
from .. import ranks

DEFAULT_PROMPT = "Explain in two sentences why the sky is blue."
_POSITIONS = 2**20  # of a model that names no limit


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_checkpoint_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "model", nargs=None if required else "?", help="a folder, or a name on the Hugging Face Hub"
    )
    parser.add_argument(
        "--dtype", choices=("auto", "bfloat16", "float16", "float32"), default="auto"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the checkpoint's own code"
    )


def add_model_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    add_checkpoint_arguments(parser, required)
    parser.add_argument("--executor", choices=NAMES, default="auto")
    parser.add_argument(
        "--device", help="default: npu or cuda if the executor can use one, else cpu"
    )


def add_strict_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="fail if anything does not fuse")


def note(text: str) -> None:
    if ranks.is_first():
        print(text, file=sys.stderr, flush=True)


@contextmanager
def working(doing: str) -> Iterator[None]:
    """Counts the seconds on a terminal, and in a log now and then."""
    if not sys.stderr.isatty():
        note(f"{doing}.")
    with elapsed(doing, logs=True) if ranks.is_first() else nullcontext():
        yield


def has_npu() -> bool:
    return hasattr(torch, "npu") and torch.npu.is_available()


def device_for(options: argparse.Namespace) -> torch.device:
    if options.device:
        return torch.device(options.device)
    if options.executor in ("auto", "ascend", "ascend-cann", "triton") and has_npu():
        return torch.device("npu")
    wants_gpu = options.executor in ("auto", "triton") and torch.cuda.is_available()
    return torch.device("cuda" if wants_gpu else "cpu")


def prepare_executor(executor: str) -> None:
    if executor == "sim" and package.problem() is None and not calculator.library().exists():
        note("Building PyPTO's interpreter, once. This takes about a minute.")
        calculator.build()


def import_transformers(name: str) -> Any:
    if find_spec("transformers") is None:
        raise ImportError(
            "this command needs transformers: install torch_pypto's `transformers` extra"
        )
    if name.startswith(("/", ".", "~")) and not Path(name).is_dir():
        raise FileNotFoundError(f"{name} is not a folder")
    import transformers

    if not sys.stderr.isatty() or not ranks.is_first():
        transformers.logging.disable_progress_bar()
    return transformers


def load_model(options: argparse.Namespace) -> Any:
    transformers = import_transformers(options.model)
    from ..._hf.quantization.loading import load

    prepare_executor(options.executor)
    trust = {"trust_remote_code": options.trust_remote_code}
    if not torch.distributed.is_initialized():
        return load(options.model, dtype=options.dtype, **trust).to(device_for(options))
    if options.device:
        raise ValueError("under torchrun each rank takes its own device, so leave out --device")
    split = ranks.distributed_config(
        transformers.AutoConfig.from_pretrained(options.model, **trust)
    )
    return load(options.model, dtype=options.dtype, distributed_config=split, **trust)


def load_tokenizer(options: argparse.Namespace) -> Any:
    return import_transformers(options.model).AutoTokenizer.from_pretrained(
        options.model, trust_remote_code=options.trust_remote_code
    )


def end_with_the_turn(model: Any, tokenizer: Any) -> None:
    """A checkpoint with no generation_config.json may name only the token that ends a document."""
    ends, turn = model.generation_config.eos_token_id, tokenizer.eos_token_id
    if ends is not None and turn is not None and tokenizer.chat_template is not None:
        ends = [ends] if isinstance(ends, int) else ends
        model.generation_config.eos_token_id = list(dict.fromkeys([*ends, turn]))


def positions(model: Any) -> int:
    """The most tokens that a sequence may have."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or _POSITIONS


def random_prompt(model: Any, batch: int, tokens: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    size = model.config.get_text_config().vocab_size
    return torch.randint(size, (batch, tokens), generator=generator).to(model.device)
