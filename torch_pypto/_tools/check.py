"""Runs an executor beside the reference, and keeps a call so that it can be run again elsewhere."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .._ops.contract import Contract
from .._ops.families import CONTRACTS, gqa, mla
from .._ops.operands import Operands
from .._ops.selection import margins
from .._ops.tolerance import error, in_rows, least_margin, tolerance

_FORMAT = "torch_pypto.check/1"
_GQA = (
    (gqa.QKV_ROPE_CACHE, "query"),
    (gqa.PAGED_ATTENTION, "attended"),
    (gqa.OUTPUT_MLP, "out"),
)
_MLA = (
    (mla.MLA_PROLOG, "query"),
    (mla.LIGHTNING_INDEXER, "selected"),
    (mla.LATENT_ATTENTION, "out"),
)
# The stages of an op, each with the argument that its result is to the later ones.
_STAGES = {gqa.DECODE_LAYER: _GQA, gqa.PREFILL_LAYER: _GQA, mla.MLA_FRONT: _MLA}


@dataclass(frozen=True)
class Comparison:
    """One call. Its tensors are on the host; results are the op's and the caches that it writes."""

    contract: Contract
    executor: str
    inputs: Operands
    expected: dict[str, Tensor]
    actual: dict[str, Tensor]
    tied: Tensor  # the tokens whose top-k could rightly go either way

    @property
    def error(self) -> float:
        rows = {name: ~self.tied if name == "out" else slice(None) for name in self.expected}
        return max(
            error(in_rows(name, self.actual[name][at]), in_rows(name, self.expected[name][at]))
            for name, at in rows.items()
        )

    @property
    def tolerance(self) -> float:
        return tolerance(self.contract, self.inputs)


def _copy_to(call: Operands, device: torch.device | str) -> Operands:
    return call.map(lambda tensor: tensor.detach().to(device, copy=True))


def _results(contract: Contract, call: Operands, out: Tensor) -> dict[str, Tensor]:
    caches = {name: t for name, t in call.tensors().items() if name in contract.written}
    return {name: tensor.to("cpu", copy=True) for name, tensor in {"out": out, **caches}.items()}


def compare(
    contract: Contract, executor: str, call: Operands, run: Callable[[], Tensor]
) -> Comparison:
    """`run` makes the call. The reference runs on the host, apart from the device."""
    inputs, scratch = _copy_to(call, "cpu"), _copy_to(call, "cpu")
    actual = _results(contract, call, run())
    with margins(len(actual["out"])) as margin:
        expected = _results(contract, scratch, contract.reference(scratch))
    return Comparison(
        contract, executor, inputs, expected, actual, margin <= least_margin(contract, inputs)
    )


def rerun(
    contract: Contract, inputs: Operands, executor: str, device: torch.device | str
) -> Comparison:
    own = contract.take(inputs | Operands(executor=executor))
    call = _copy_to(own, device)
    return compare(contract, executor, call, lambda: contract.op(*contract.positional(call)))


def first_stage_off(layer: Comparison, device: torch.device | str) -> Comparison:
    """Gives each stage the reference's inputs. If all are right, the layer itself is off."""
    inputs = layer.inputs
    for contract, result in _STAGES.get(layer.contract, ()):
        if contract is mla.LIGHTNING_INDEXER and inputs.index_cache is None:
            continue
        stage = rerun(contract, inputs, layer.executor, device)
        if stage.error > stage.tolerance:
            return stage
        inputs = inputs | Operands.of((stage.expected | {result: stage.expected["out"]}).items())
    return layer


def save(comparison: Comparison, path: Path) -> None:
    inputs = comparison.inputs.tensors()
    groups = {"input": inputs, "expected": comparison.expected, "actual": comparison.actual}
    tensors = {
        f"{group}.{name}": t.contiguous() for group in groups for name, t in groups[group].items()
    }
    scalars = {name: value for name, value in vars(comparison.inputs).items() if name not in inputs}
    metadata = {"format": _FORMAT, "op": comparison.contract.name, "scalars": json.dumps(scalars)}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        save_file(tensors, Path(folder, path.name), metadata)
        Path(folder, path.name).replace(path)


def load(path: Path) -> tuple[Contract, Operands]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} was not saved by `torch-pypto check --save`")
            names = [name for name in file.keys() if name.startswith("input.")]  # noqa: SIM118
            inputs = {name.removeprefix("input."): file.get_tensor(name) for name in names}
    except SafetensorError as problem:
        raise ValueError(f"{path} is not a whole safetensors file: {problem}") from None
    if metadata["op"] not in CONTRACTS:
        raise ValueError(
            f"{path} holds a call of {metadata['op']}, which this version does not have"
        )
    return CONTRACTS[metadata["op"]], Operands.of(
        (json.loads(metadata["scalars"]) | inputs).items()
    )
