"""Write a checkpoint in int8 or in four bits, in compressed-tensors format."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from . import loading

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_LINE_BYTES = 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_checkpoint_arguments(parser)
    parser.add_argument("folder", type=Path, help="where to write; it must hold no checkpoint")
    parser.add_argument(
        "--bits", type=int, choices=(8, 4), default=8, help="8 is W8A8, the default; 4 is W4A16"
    )
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="leave these in floating point, such as down_proj or layers.0; may be repeated",
    )
    parser.add_argument("--lm-head", action="store_true", help="quantise the LM head too")


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and in a log a line now and then."""
    from transformers.utils.logging import tqdm

    done = 0

    def advance(count: int) -> None:
        nonlocal done
        bar.update(count)
        if (done := done + count) % _LINE_BYTES < count and not sys.stderr.isatty():
            loading.note(f"Quantised {done / 1e6:,.0f} of {total / 1e6:,.0f} MB")

    with tqdm(total=total, desc="Quantising", unit="B", unit_scale=True) as bar:
        yield advance


def run(options: argparse.Namespace) -> int:
    transformers = loading.import_transformers(options.model)
    from ..._hf.quantization import staging, writing
    from ..._hf.quantization.converting import Conversion
    from ..._hf.quantization.loading import Source

    writing.check_can_write()
    loading.check_config(options.model, options.trust_remote_code)
    staging.check_is_free(options.folder)
    trust, tokenizer = {"trust_remote_code": options.trust_remote_code}, None
    if any(map(Source(options.model, {}).find, _TOKENIZER_FILES)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, **trust)
    with ExitStack() as stack:
        # By default SIGTERM ends the process with no cleaning up.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        # What a killed run left is removed before the free space is measured.
        folder = stack.enter_context(staging.staged(options.folder))
        conversion = Conversion(
            options.model,
            options.folder,
            bits=options.bits,
            skip=options.skip,
            lm_head=options.lm_head,
            dtype=None if options.dtype == "auto" else getattr(torch, options.dtype),
            **trust,
        )
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        with _progress(conversion.size()) as advance:
            conversion.write(folder, advance)

    count, kind = conversion.projections, f"int{options.bits}"
    size = sum(path.stat().st_size for path in options.folder.glob("*.safetensors"))
    if options.json:
        found = {"folder": str(options.folder), f"{kind}_projections": count, "bytes": size}
        print(json.dumps(found))
    else:
        megabytes = f"{size / 1e6:,.0f} MB"
        print(f"Wrote {options.folder}: {count} {kind} projections, {megabytes} of weights.")
    return 0
