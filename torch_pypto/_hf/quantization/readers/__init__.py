"""Turns a quantised checkpoint's files into `Weight`s, a projection at a time.

A reader is a module here that has `METHOD`, the `quant_method` that it reads, and these functions:

unsupported(scheme): the words for what the scheme has that is not read, or None
read(tensors, scheme, config): yields each `Projection`, and removes the tensors that make it up
expect(scheme, config): from the JSON alone, a function from a projection's name to its `Coding`
"""

import pkgutil
import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from transformers.utils.logging import tqdm

from . import modelslim, names
from .files import Tensors, list_tensors, only, read_json
from .parts import Options
from .projections import Projection

T = TypeVar("T")

_MODULES = [import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
_READERS = {module.METHOD: module for module in _MODULES if hasattr(module, "METHOD")}
_UNUSED = re.compile(r"(^|\.)mtp\.|\.rotary_emb\.inv_freq$")
_LAYER = re.compile(r"(?:model\.)?layers\.(\d+)\.")
_CODES = "weight", "qweight", "weight_packed"


class Checkpoint(NamedTuple):
    """By transformers' names, with each expert apart. No weight has been read yet."""

    folder: Path
    projections: dict[str, Projection]  # by module
    tensors: Tensors  # the rest, with the biases of the projections

    def check_scales(self) -> None:
        for projection in tqdm(self.projections.values(), desc="Checking scales", leave=False):
            projection.checked_scales()


class Scheme(NamedTuple):
    reader: Any
    options: Options
    config: Options


def scheme_of(folder: Path, name: str) -> Scheme | None:
    """From the JSON files alone. None unless they say that the checkpoint is quantised."""
    config = read_json(folder / "config.json")
    text = config.get("text_config") or {}
    options = config.get("quantization_config") or text.get("quantization_config")
    usual = folder / modelslim.DESCRIPTION
    if listed := usual if usual.exists() else only(folder, modelslim.DESCRIPTIONS):
        options = read_json(listed)
    elif not options:
        return None
    try:
        is_modelslim = listed or "model_quant_type" in options
        method = modelslim.METHOD if is_modelslim else options.get("quant_method")
        if (reader := _READERS.get(method)) is None:
            other = str(method or "a method that config.json does not name")
        else:
            other = reader.unsupported(options)
    except (AttributeError, KeyError, TypeError):
        raise ValueError(f"the quantization_config of {name} is malformed") from None
    if other is not None:
        raise ValueError(f"{name} is quantised with {other}, which torch_pypto does not read")
    return Scheme(reader, options, {**config, **text})


def _is_used(name: str, config: Options, with_drafts: bool) -> bool:
    """Draft layers, for multi-token prediction, follow the model's own."""
    first = config.get("num_hidden_layers") or 0
    drafts = range(first, first + (config.get("num_nextn_predict_layers") or 0))
    is_draft = (n := _LAYER.match(name)) and int(n[1]) in drafts
    return not _UNUSED.search(name) and (with_drafts or not is_draft)


def check_no_codes(tensors: Tensors) -> None:
    """Whoever took them for floats would get numbers, and wrong ones."""
    for name, stored in tensors.items():
        if name.rpartition(".")[2] in _CODES and not stored.is_float:
            raise ValueError(f"{name} is {stored.dtype}, and no quantization_config describes it")


def _renamed(found: Iterable[tuple[str, T]], model_type: str) -> dict[str, T]:
    renamed: dict[str, T] = {}
    for name, value in found:
        if renamed.setdefault(new := names.in_transformers(name, model_type), value) is not value:
            raise ValueError(f"the checkpoint has {new} twice, once as {name}")
    return renamed


def open_checkpoint(folder: Path, scheme: Scheme, with_drafts: bool = False) -> Checkpoint:
    """Checks the shards, and that each projection has its parts in their dtypes and shapes."""
    reader, options, config = scheme
    tensors = list_tensors(folder, *getattr(reader, "STEMS", ["model"]))
    tensors = {name: x for name, x in tensors.items() if _is_used(name, config, with_drafts)}
    projections = {each.name: each for each in reader.read(tensors, options, config)}
    check_no_codes(tensors)
    for name in tensors:
        owner, _, part = name.rpartition(".")
        is_of_floats = f"{owner}.weight" in tensors and part.startswith(("weight_", "scale"))
        if is_of_floats or (owner in projections and part != "bias"):
            raise ValueError(f"the checkpoint has {name}, which is no part of its scheme")
    kind = config.get("model_type", "")
    return Checkpoint(folder, _renamed(projections.items(), kind), _renamed(tensors.items(), kind))
