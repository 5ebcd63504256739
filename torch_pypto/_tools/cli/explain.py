"""Show what fuses in a model's decode step, where it runs, and why the rest does not."""

import argparse
import json
from contextlib import nullcontext

import torch

from ..explain import compiled_apart, observe
from . import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser)
    parser.add_argument("--batch", type=loading.positive, default=1)
    parser.add_argument(
        "--patch", action="store_true", help="explain patch, not the torch.compile backend"
    )


def run(options: argparse.Namespace) -> int:
    model = loading.load_model(options)
    from ..._hf import compat
    from ..._hf.patch import patch

    ids = loading.random_prompt(model, options.batch, 5)
    with torch.no_grad():
        cache = model(ids[:, :-1], use_cache=True)[compat.CACHE]

    def step() -> None:
        forward = (
            patch(model, options.executor)
            if options.patch
            else compiled_apart(model, options.executor)
        )
        forward(ids[:, -1:], **{compat.CACHE: cache})

    with nullcontext() if options.patch else loading.working("Tracing the decode step"):
        report = observe(step)
    if options.json:
        refusals = [vars(refusal) | {"reason": refusal.reason.value} for refusal in report.refusals]
        print(json.dumps({"fused": [row._asdict() for row in report.fused], "refusals": refusals}))
    else:
        print(report)
    return 0
