"""Show what is installed, and which executors can run here."""

import argparse
import json
import os
import platform
from importlib import metadata
from typing import NamedTuple

import torch

from ..._executors import cpu
from ..._executors.ascend.npu import card, toolkit
from ..._executors.ascend.pypto import calculator, package
from ..._executors.triton import machine
from ..._ops.families.gqa import DECODE_LAYER
from ..._ops.samples.gqa import Sample
from ..._ops.tolerance import TOLERANCE, error
from ..._runtime.choice import AUTO
from ..explain import table
from . import loading

_PACKAGES = (
    "torch-pypto",
    "torch",
    "transformers",
    "pypto",
    "torch-npu",
    "triton",
    "triton-ascend",
)


class Status(NamedTuple):
    usable: bool
    detail: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _try_a_layer(executor: str, device: torch.device, kernels: str) -> Status:
    sample = Sample()
    call = sample.operands(DECODE_LAYER)
    call.executor = executor
    actual = DECODE_LAYER.op(*DECODE_LAYER.positional(call.map(lambda x: x.to(device))))
    right = (
        error(actual, DECODE_LAYER.reference(sample.operands(DECODE_LAYER)))
        <= TOLERANCE[sample.dtype]
    )
    verdict = "matches" if right else "DOES NOT match"
    return Status(right, f"{kernels}; a small layer {verdict} the reference")


def _cpu() -> Status:
    kernels = f"{cpu.instruction_set().name}, {torch.get_num_threads()} threads"
    return _try_a_layer("cpu", torch.device("cpu"), kernels)


def _triton(device: torch.device) -> Status:
    if device.type == "cpu" and not machine.is_interpreting():
        return Status(False, "there is no GPU or Ascend card, and TRITON_INTERPRET=1 is not set")
    if (problem := machine.problem(device)) is not None:
        return Status(False, problem)
    where = "Triton's interpreter"
    if device.type != "cpu":
        where = torch.get_device_module(device).get_device_name(device)
    try:
        return _try_a_layer("triton", device, where)
    except Exception as failure:  # Triton needs a compiler and headers, and has no one error type
        return Status(False, f"{where}; a small layer fails with {failure!r:.300}")


def _sim() -> Status:
    if (problem := package.problem()) is not None:
        return Status(False, problem)
    if calculator.library().exists():
        return Status(True, f"the interpreter is built, in {calculator.cache_folder()}")
    if missing := calculator.missing_tools():
        return Status(False, f"building the interpreter needs {' and '.join(missing)}")
    return Status(True, "the first use builds the interpreter, in about a minute")


def _stack() -> list[toolkit.Requirement]:
    """Nothing on a machine with no sign of Ascend."""
    if loading.has_npu():
        version_of = card.torch_npu().utils.get_cann_version
        return [*toolkit.versions(version_of("CANN"), version_of("DRIVER")), *toolkit.files()]
    return list(toolkit.files()) if "ASCEND_HOME_PATH" in os.environ else []


def _ascend(stack: list[toolkit.Requirement]) -> Status:
    if not loading.has_npu():
        return Status(
            False,
            "torch_npu finds no card" if _version("torch-npu") else "torch_npu is not installed",
        )
    device = torch.device("npu", torch.get_device_module("npu").current_device())
    if problem := card.problem(device) or next((r.problem for r in stack if r.problem), None):
        return Status(False, problem)
    chip = f"{card.chip(device)}, {card.cube_cores(device)} cube cores"
    return Status(True, f"{chip}; run `torch-pypto check MODEL` before relying on it")


def run(options: argparse.Namespace) -> int:
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    device, stack = machine.default_device(), _stack()
    executors = {
        "ascend": _ascend(stack),
        "cpu": _cpu(),
        "triton": _triton(device),
        "sim": _sim(),
        "reference": Status(True, "plain PyTorch"),
    }
    usable = {("cpu", "cpu"): True, ("ascend", "npu"): executors["ascend"].usable}
    usable["triton", device.type] = executors["triton"].usable
    auto = {
        kind: next((name for name in names if usable.get((name, kind))), "reference")
        for kind, names in AUTO.items()
    }
    registered = "pypto" in torch.compiler.list_backends()
    if options.json:
        statuses = {name: status._asdict() for name, status in executors.items()}
        print(
            json.dumps(
                {
                    "versions": versions,
                    "ascend_stack": {each.name: each._asdict() for each in stack},
                    "executors": statuses,
                    "auto": auto,
                    "backend_registered": registered,
                }
            )
        )
    else:
        print(
            *table([(name, version or "not installed") for name, version in versions.items()]),
            "",
            sep="\n",
        )
        if stack:
            rows = [
                (
                    r.name,
                    "no" if r.problem else "yes" if r.found else "unknown",
                    r.problem or r.found or "",
                )
                for r in stack
            ]
            print(*table(rows), "", sep="\n")
        print(
            *table(
                [(name, "yes" if s.usable else "no", s.detail) for name, s in executors.items()]
            ),
            "",
            sep="\n",
        )
        print(
            "auto picks",
            ", ".join(f"{name} for {device} tensors" for device, name in auto.items()),
        )
        print(f'backend="pypto" is {"" if registered else "NOT "}registered')
    return 0 if registered and executors["cpu"].usable else 1
