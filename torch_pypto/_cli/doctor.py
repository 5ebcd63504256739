"""Show what is installed, and which executors can run here."""

import argparse
import json
import platform
from importlib import metadata
from typing import NamedTuple

import torch

from .._contracts.dense import DECODE_LAYER
from .._contracts.samples import Sample
from .._contracts.tolerance import TOLERANCE, error
from .._executors import cpu
from .._executors.choice import preferred
from .._explain import table
from .._npu import card
from .._pypto import calculator, package
from . import loading

_PACKAGES = ("torch-pypto", "torch", "transformers", "pypto", "torch-npu")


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


def _cpu() -> Status:
    sample = Sample()
    actual = DECODE_LAYER.op(*vars(sample.operands(DECODE_LAYER)).values())
    right = (
        error(actual, DECODE_LAYER.reference(sample.operands(DECODE_LAYER)))
        <= TOLERANCE[sample.dtype]
    )
    verdict = "matches" if right else "DOES NOT match"
    kernels = f"{cpu.instruction_set().name}, {torch.get_num_threads()} threads"
    return Status(right, f"{kernels}; a small layer {verdict} the reference")


def _sim() -> Status:
    if (problem := package.problem()) is not None:
        return Status(False, problem)
    if calculator.library().exists():
        return Status(True, f"the interpreter is built, in {calculator.cache_folder()}")
    if missing := calculator.missing_tools():
        return Status(False, f"building the interpreter needs {' and '.join(missing)}")
    return Status(True, "the first use builds the interpreter, in about a minute")


def _ascend() -> Status:
    if not loading.has_npu():
        return Status(
            False,
            "torch_npu finds no card" if _version("torch-npu") else "torch_npu is not installed",
        )
    device = torch.device("npu", torch.get_device_module("npu").current_device())
    if (problem := card.problem(device)) is not None:
        return Status(False, problem)
    return Status(True, f"{card.chip(device)}; run `torch-pypto check MODEL` before relying on it")


def run(options: argparse.Namespace) -> int:
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    executors = {
        "ascend": _ascend(),
        "cpu": _cpu(),
        "sim": _sim(),
        "reference": Status(True, "plain PyTorch"),
    }
    auto = {
        "cpu": preferred("auto", torch.device("cpu")),
        "npu": "ascend" if executors["ascend"].usable else "reference",
    }
    registered = "pypto" in torch.compiler.list_backends()
    if options.json:
        statuses = {name: status._asdict() for name, status in executors.items()}
        print(
            json.dumps(
                {
                    "versions": versions,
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
        print(
            *table(
                [(name, "yes" if s.usable else "no", s.detail) for name, s in executors.items()]
            ),
            "",
            sep="\n",
        )
        print(
            "auto picks",
            " and ".join(f"{name} for {device} tensors" for device, name in auto.items()),
        )
        print(f'backend="pypto" is {"" if registered else "NOT "}registered')
    return 0 if registered and executors["cpu"].usable else 1
