"""The arguments that name a model, and loading it."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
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
        try:
            return torch.empty(0, device=options.device).device
        except (AssertionError, ImportError, RuntimeError) as error:
            raise ValueError(
                f"torch has no device {options.device!r} here: see `torch-pypto doctor`"
            ) from error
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


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """A damaged file can fail anywhere in transformers, with an error that names no file."""
    try:
        yield
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"cannot load {what}: {type(error).__name__}: {error}") from error


def check_config(name: str, trusts_code: bool | None = None) -> None:
    """Says in a line, and in the command's terms, what transformers would say in a page.

    `trusts_code` is None for a command that never runs a checkpoint's code.
    """
    transformers = import_transformers(name)
    from ..._hf.quantization.loading import Source
    from ..._hf.quantization.readers.files import read_json

    if not Path(name).is_dir() and not re.fullmatch(r"([\w.-]+/)?[\w.-]+", name):
        raise FileNotFoundError(f"{name} is neither a folder nor a name on the Hugging Face Hub")
    if (path := Source(name, {}).find("config.json")) is None:
        if Path(name).is_dir() and not Path(name, "adapter_config.json").exists():
            raise FileNotFoundError(f"{name} has no config.json: give the folder of a checkpoint")
        return
    config = read_json(path)
    if not isinstance(kind := config.get("model_type"), str) or (
        trusts_code and "auto_map" in config
    ):
        return
    if kind not in transformers.CONFIG_MAPPING:
        way_out = "it may need a later one"
        if "auto_map" in config and trusts_code is not None:
            way_out = "--trust-remote-code runs the checkpoint's own code for it"
        version = transformers.__version__
        raise ValueError(f"{name} is a {kind!r}, which transformers {version} lacks: {way_out}")
    if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
        "text_config" not in config
    ):
        raise ValueError(f"{name} is a {kind!r}, which is not a causal language model")


def load_model(options: argparse.Namespace) -> Any:
    transformers = import_transformers(options.model)
    from ..._hf.quantization.loading import load

    check_config(options.model, options.trust_remote_code)
    prepare_executor(options.executor)
    trust = {"trust_remote_code": options.trust_remote_code}
    load_whole = partial(load, options.model, whole=True, dtype=options.dtype, **trust)
    with _loading(options.model):
        if not torch.distributed.is_initialized():
            device = device_for(options)
            return load_whole().to(device)
        if options.device:
            raise ValueError("under torchrun each rank takes its own device, so leave out --device")
        config = transformers.AutoConfig.from_pretrained(options.model, **trust)
        return load_whole(distributed_config=ranks.distributed_config(config))


def load_tokenizer(options: argparse.Namespace) -> Any:
    check_config(options.model, options.trust_remote_code)
    with _loading(f"the tokenizer of {options.model}"):
        tokenizer = import_transformers(options.model).AutoTokenizer.from_pretrained(
            options.model, trust_remote_code=options.trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up
        raise FileNotFoundError(f"{options.model} has no tokenizer: add its tokenizer.json")
    return tokenizer


def end_with_the_turn(model: Any, tokenizer: Any) -> None:
    """A checkpoint with no generation_config.json may name only the token that ends a document."""
    ends, turn = model.generation_config.eos_token_id, tokenizer.eos_token_id
    if ends is not None and turn is not None and tokenizer.chat_template is not None:
        ends = [ends] if isinstance(ends, int) else ends
        model.generation_config.eos_token_id = list(dict.fromkeys([*ends, turn]))


def positions(config: Any) -> int:
    """The most tokens that a sequence may have."""
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _POSITIONS


def random_prompt(model: Any, batch: int, tokens: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    size = model.config.get_text_config().vocab_size
    return torch.randint(size, (batch, tokens), generator=generator).to(model.device)
