"""Say whether a model fits each card, from its config alone."""

import argparse
import json
import math
from functools import cache
from typing import Any

import torch

from ..._runtime.progress import elapsed
from .. import ranks
from ..explain import table
from . import loading

_GIB = 2**30
_CONTEXT = _CHUNK = 4096


def _gibibytes(text: str) -> int:
    try:
        size = float(text) * _GIB
    except ValueError:
        size = 0
    if not 1 <= size < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of GiB, such as 64")
    return int(size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_checkpoint_arguments(parser)
    parser.add_argument(
        "--memory", type=_gibibytes, required=True, metavar="GIB", help="free on each card"
    )
    for name, default, metavar, text in (
        ("tp", 1, "N", "the ranks that it is split over"),
        ("batch", 1, "B", "sequences"),
        ("context", _CONTEXT, "C", "tokens of each sequence"),
        ("chunk", _CHUNK, "T", "tokens of each sequence that are prefilled at once"),
    ):
        options: dict[str, Any] = {"metavar": metavar, "help": f"{text}; default {default}"}
        parser.add_argument(f"--{name}", type=loading.positive, default=default, **options)
    parser.add_argument(
        "--bits", type=int, choices=(8, 4), help="as `quantize` would write it, not as it is"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _show(found: dict[str, Any]) -> None:
    print(
        f"{found['model']} in {' and '.join(found['formats'])} on {_count(found['tp'], 'rank')}, "
        f"with {_count(found['batch'], 'sequence')} of {_count(found['context'], 'token')}\n"
    )
    labels = {"weight": "weights", "cache": "cache", "state": "state", "workspace": "workspace"}
    rows: list[list[object]] = [["on each", "       GiB"]]
    for name, label in (labels | {"total": "total"}).items():
        if size := found[f"{name}_bytes"]:
            rows.append([label, f"{size / _GIB:>10,.2f}"])
    print(*table(rows), "", sep="\n")
    memory, spare = found["memory_bytes"], abs(found["memory_bytes"] - found["total_bytes"])
    if found["fits"]:
        print(f"It fits {memory / _GIB:g} GiB, with {spare / _GIB:,.2f} to spare.")
    else:
        print(f"It does not fit {memory / _GIB:g} GiB: it needs {spare / _GIB:,.2f} more.")
    fewest, longest = found["fewest_ranks"], found["longest_context"]
    print(f"Fewest ranks: {fewest or 'it fits on no number that it splits over'}.")
    print(f"Longest context on {_count(found['tp'], 'rank')}: {_count(longest, 'token')}.")
    chunks = f", and prefill_chunk_size={found['chunk']}" * (found["chunk"] < found["context"])
    print(f"This assumes PagedCache(max_pages={found['max_pages']}){chunks}.")


def run(options: argparse.Namespace) -> int:
    transformers = loading.import_transformers(options.model)
    from ..._hf.families import FAMILY_OF_MODEL_TYPE
    from ..._hf.quantization.loading import Source
    from ..._hf.quantization.mock_up import mock_up
    from ..fit import Footprint, Load, fewest_ranks

    loading.check_config(options.model, options.trust_remote_code)
    trust = {"trust_remote_code": options.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(options.model, **trust)
    text, scheme = config.get_text_config(), Source(options.model, {}).scheme()
    if text.model_type not in FAMILY_OF_MODEL_TYPE:
        known = ", ".join(FAMILY_OF_MODEL_TYPE)
        raise ValueError(f"{options.model} is a {text.model_type!r}, and fit knows {known}")
    coded = options.bits or (scheme and scheme.reader.expect(scheme.options, scheme.config))
    dtype = getattr(torch, options.dtype, None) or config.dtype or text.dtype or torch.bfloat16

    @cache
    def footprint(count: int) -> Footprint:
        split = ranks.distributed_config(config, count) if count > 1 else None
        with mock_up(config, coded, split, dtype=dtype, **trust) as model:
            return Footprint.of(model)

    load, memory = Load(options.batch, options.context, options.chunk), options.memory
    with elapsed("At work"):
        own = footprint(options.tp)
        sizes, fewest = own.under(load), fewest_ranks(footprint, load, memory)
    found = {
        "model": options.model,
        "fits": sum(sizes) <= memory,
        "formats": own.formats,
        "tp": options.tp,
        **load._asdict(),
        **{f"{name}_bytes": size for name, size in sizes._asdict().items()},
        "total_bytes": sum(sizes),
        "memory_bytes": memory,
        "max_pages": own.pages(load),
        "fewest_ranks": fewest,
        "longest_context": own.longest_context(load, memory, loading.positions(config)),
    }
    if options.json:
        print(json.dumps(found))
    else:
        _show(found)
    return 0
