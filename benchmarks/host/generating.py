"""A token of `generate`: what sampling adds to it, and how much of it is Python."""

import statistics
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_pypto
from torch_pypto import _host
from torch_pypto._tools.explain import table

from . import pytorch
from .timing import Contender, interleave

QWEN3_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
_GREEDY = {"do_sample": False}


def _generator(model: Any, batch: int, tokens: int, options: dict[str, Any]) -> Contender:
    """The prompt is one token, so that every step is a decode step."""
    ids = torch.randint(1000, (batch, 1))
    options = {"max_new_tokens": tokens, "eos_token_id": None, **options}
    return Contender(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options))


def sampling_case(model: Any, rounds: int, tokens: int = 16) -> None:
    """Random weights give flat logits, among which top-p nearly always cuts between equal ones."""
    rows: list[list[object]] = [
        ["logits", "batch", "greedy, ms", "sampled", "with transformers' top-p"]
    ]
    int8 = torch_pypto.quantize(pytorch.twin(model), lm_head=True)
    for logits, gain in ("flat", 1), ("peaked", 8):
        ours = torch_pypto.patch(pytorch.twin(int8), strict=True)
        ours.model.norm.weight = nn.Parameter(gain * ours.model.norm.weight)
        stock = pytorch.twin(ours)
        del stock._get_logits_processor
        ways = {"greedy": (ours, _GREEDY), "ours": (ours, QWEN3_SAMPLING)}
        ways["stock"] = stock, QWEN3_SAMPLING
        for batch in (1, 8):
            runs = {name: _generator(way[0], batch, tokens, way[1]) for name, way in ways.items()}
            times = interleave(runs, rounds, "sampling", 1)
            ratios = [f"{times.ratio(name, 'greedy'):.2f}" for name in ("ours", "stock")]
            rows.append([logits, batch, f"{times.quartiles_ms('greedy')[1] / tokens:.1f}", *ratios])
    print(
        "Qwen3-0.6B's shape in int8, a sampled token over a greedy one", *table(rows), "", sep="\n"
    )


class _Read(nn.Module):
    """Stands for all the layers, and only reads what they would."""

    def __init__(self, read: Contender) -> None:
        super().__init__()
        self.read = read

    def forward(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        self.read.run()
        return hidden


def _bare_loop(model: Any, read: Contender) -> Any:
    """transformers' own code about kernels that would cost a read, and no Python."""
    bare = pytorch.twin(model)
    bare.model.layers = nn.ModuleList([_Read(read)])
    logits = torch.randn(1, 1, model.config.vocab_size, dtype=model.dtype)
    bare.lm_head.forward = lambda _: logits
    return bare


def token_case(model: Any, rounds: int, folder: Path, tokens: int = 64) -> None:
    read = pytorch.reader(list(model.parameters()), folder)
    runs = {
        "read": Contender(lambda: [read.run() for _ in range(tokens)]),
        "transformers' loop and the read": _generator(_bare_loop(model, read), 1, tokens, _GREEDY),
        "patch": _generator(pytorch.prepared("patch", model), 1, tokens, _GREEDY),
    }
    times, kernels, run = interleave(runs, rounds, "token", 1), list[float](), _host.Batch.run

    def timed(batch: _host.Batch, threads: int) -> None:
        start = time.perf_counter()
        run(batch, threads)
        kernels.append(time.perf_counter() - start)

    shares = []
    with mock.patch.object(_host.Batch, "run", timed):
        for _ in range(rounds):
            kernels.clear()
            shares.append(1 / runs["patch"].seconds() * sum(kernels))
    rows: list[list[object]] = [["", "ms", "x read"]]
    rows += [
        [name, f"{times.quartiles_ms(name)[1] / tokens:.1f}", f"{times.ratio(name, 'read'):.2f}"]
        for name in runs
    ]
    share = f"The kernels take {statistics.median(shares):.0%} of patch's token."
    print("SmolLM2-135M, a greedy token of generate()", *table(rows), share, "", sep="\n")
