"""Run an executor beside the reference, layer by layer, and name the first op that is off."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..._ops.families import CONTRACTS
from ..._runtime import events
from ..._runtime.choice import preferred
from . import loading

if TYPE_CHECKING:
    from ..check import Comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_model_arguments(parser, required=False)
    parser.add_argument("--batch", type=loading.positive, default=1)
    parser.add_argument(
        "--context",
        type=loading.positive,
        default=130,
        help="prompt tokens; default: 130, which crosses a page",
    )
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FILE",
        help="keep the first call that is off, or else the furthest",
    )
    parser.add_argument(
        "--replay", type=Path, metavar="FILE", help="run a saved call, in place of a model"
    )


class _Findings:
    """Prints each comparison as it comes, and holds on to one."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.rows: list[dict[str, Any]] = []
        self.kept: Comparison | None = None
        self.kept_row: dict[str, Any] = {"ok": True, "error": -1.0}
        self.layer = 0

    def add(self, comparison: "Comparison") -> None:
        op, error, tolerance = comparison.contract.name, comparison.error, comparison.tolerance
        layer = None if op.endswith("_head") else self.layer
        self.layer += CONTRACTS[op].ends_layer
        row = {"op": op, "layer": layer, "executor": comparison.executor, "error": error}
        row |= {"tolerance": tolerance, "ok": error <= tolerance}
        row["near_ties"] = ties = int(comparison.tied.sum())
        if not self.quiet:
            if not self.rows:
                print(f"{'op':<18}{'layer':<7}{'executor':<11}{'error':<10}tolerance")
            place, verdict = "" if layer is None else layer, "ok" if row["ok"] else "OFF"
            verdict += f" ({ties} tokens at a near tie left out)" if ties else ""
            print(
                f"{op:<18}{place:<7}{comparison.executor:<11}{error:<10.1e}{tolerance:<11.1e}{verdict}",
                flush=True,
            )
        self.rows.append(row)
        if self.kept_row["ok"] and error > self.kept_row["error"]:
            self.kept, self.kept_row = comparison, row


def _run_model(options: argparse.Namespace, findings: _Findings) -> None:
    model = loading.load_model(options)
    from ..._hf import compat
    from ..._hf.cache import PagedCache
    from ..._hf.patch import patch
    from ..check import compare

    def beside_reference(launch: events.Launch, run: Callable[[], torch.Tensor]) -> torch.Tensor:
        call = launch.contract.bind(launch.args)
        comparison = compare(launch.contract, launch.executor, call, run)
        findings.add(comparison)
        return comparison.actual["out"].to(model.device)

    patch(model, options.executor, strict=True)
    ids, cache = loading.random_prompt(model, options.batch, options.context + 1), PagedCache()
    with events.intercept(beside_reference):
        model.base_model(ids[:, :-1], **{compat.CACHE: cache})
        findings.layer = 0
        model(ids[:, -1:], **{compat.CACHE: cache})


@torch.no_grad()
def run(options: argparse.Namespace) -> int:
    if (options.model is None) == (options.replay is None):
        raise ValueError("give either a model or --replay FILE")
    if options.save is not None and (options.save.is_dir() or not options.save.parent.is_dir()):
        raise FileNotFoundError(f"--save needs a file in a folder that exists, not {options.save}")
    loading.import_transformers(options.model or "")
    from .. import check

    findings, device = _Findings(options.json), loading.device_for(options)
    if options.replay is None:
        _run_model(options, findings)
    else:
        loading.prepare_executor(options.executor)
        findings.add(
            check.rerun(*check.load(options.replay), preferred(options.executor, device), device)
        )
    kept, row = findings.kept, findings.kept_row
    assert kept is not None
    if not row["ok"]:
        kept = check.first_stage_off(kept, device)
    if options.save is not None:
        check.save(kept, options.save)

    first_off = (
        None
        if row["ok"]
        else {"op": kept.contract.name, "within": row["op"], "layer": row["layer"]}
    )
    if options.json:
        rows = [
            each | {"error": each["error"] if math.isfinite(each["error"]) else None}
            for each in findings.rows
        ]
        print(json.dumps({"ok": row["ok"], "first_off": first_off, "calls": rows}))
    elif first_off is None:
        print(f"All {len(findings.rows)} calls are within tolerance.")
    else:
        where = "" if row["layer"] is None else f", in layer {row['layer']}'s {row['op']}"
        print(f"The first op that is off is {kept.contract.name}{where}.")
    return 0 if row["ok"] else 1
