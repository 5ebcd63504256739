"""Write a model as an int8 W8A8 checkpoint, in compressed-tensors format."""

import argparse
import json
import signal
from contextlib import ExitStack
from pathlib import Path

from . import loading

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_checkpoint_arguments(parser)
    parser.add_argument("folder", type=Path, help="where to write; it must hold no checkpoint")
    parser.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="NAME",
        help="leave these in floating point, such as down_proj or layers.0; may be repeated",
    )
    parser.add_argument("--lm-head", action="store_true", help="make the LM head int8 too")


def run(options: argparse.Namespace) -> int:
    transformers = loading.import_transformers(options.model)
    from ..._hf.quantization import saving, staging
    from ..._hf.quantization.loading import Source, load
    from ..._hf.quantization.modules import QuantizedModule
    from ..._hf.quantization.quantizing import quantize

    saving.check_can_save(options.folder)
    trust = {"trust_remote_code": options.trust_remote_code}
    model, tokenizer = load(options.model, dtype=options.dtype, **trust), None
    if any(map(Source(options.model, {}).find, _TOKENIZER_FILES)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, **trust)
    quantize(model, skip=options.skip, lm_head=options.lm_head)
    with ExitStack() as stack:
        # By default SIGTERM ends the process with no cleaning up.
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        folder = stack.enter_context(staging.staged(options.folder))
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        saving.write(model, folder)

    count = sum(isinstance(module, QuantizedModule) for module in model.modules())
    size = sum(path.stat().st_size for path in options.folder.glob("*.safetensors"))
    if options.json:
        print(json.dumps({"folder": str(options.folder), "int8_projections": count, "bytes": size}))
    else:
        print(f"Wrote {options.folder}: {count} int8 projections, {size / 1e6:,.0f} MB of weights.")
    return 0
