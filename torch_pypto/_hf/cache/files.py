"""A cache's tokens as a safetensors file, which knows nothing of pages. See docs/patch.md."""

import itertools
import json
import os
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from . import rings
from .layout import CacheSpec, LayerLayout, StateSpec
from .pool import PagePool
from .sequences import Sequences

_FORMAT, _VERSION = "torch_pypto.PagedCache", "1"
_REAL = "real"


def _described(layer: LayerLayout) -> dict[str, Any]:
    def name(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    return {
        "dtype": name(layer.dtype),
        "window": layer.window,
        "rank": layer.rank,
        "specs": [spec._asdict() for spec in layer.specs],
        "states": [spec._asdict() | {"dtype": name(spec.dtype)} for spec in layer.states],
    }


def _layout(found: dict[str, Any], device: torch.device) -> LayerLayout:
    specs = tuple(CacheSpec(**spec) for spec in found["specs"])
    states = tuple(
        StateSpec(x["name"], tuple(x["shape"]), getattr(torch, x["dtype"])) for x in found["states"]
    )
    dtype = getattr(torch, found["dtype"])
    return LayerLayout(specs, dtype, device, found["window"], states, found["rank"])


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    total = zlib.crc32(description.encode())
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name} {tensor.dtype} {[*tensor.shape]}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _slots(sequences: Sequences, rate: int) -> Tensor:
    """Those of each sequence's rows in turn, where a row stands for `rate` tokens."""
    size, found = sequences.pool.page_size // rate, []
    for table, total in zip(sequences.tables, sequences.totals, strict=True):
        rows = torch.arange(total // rate, device="cpu")
        pages = torch.tensor(table, dtype=torch.long, device="cpu")
        found.append(pages[rows // size] * size + rows % size)
    return torch.cat(found)


def _places(sequences: Sequences, index: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of a layer's tensors in the pool, and which of its rows are these sequences'."""
    layer, held = sequences.pool.layout[index], sequences.pool.pages(index)
    for spec, pages in zip(layer.paged, held, strict=False):
        yield pages.flatten(0, 1), _slots(sequences, spec.rate)
    for slots in held[len(layer.paged) :]:
        yield slots, torch.tensor(sequences.states[sequences.columns], device="cpu")


def _tensors(sequences: Sequences) -> Iterator[tuple[str, Tensor]]:
    whole = torch.ones(len(sequences.totals), sequences.columns, dtype=torch.bool, device="cpu")
    yield _REAL, whole if sequences.real is None else sequences.real
    for index in range(len(sequences.pool.layout) if sequences.columns else 0):
        found = [held[rows] for held, rows in _places(sequences, index)]
        for ring in sequences.rings.get(index, ()):
            count = ring.shape[1] - (sequences.peak - sequences.columns)
            found.append(ring[rings.places(ring, sequences.totals, count)])
        yield from ((f"layers.{index}.{i}", tensor) for i, tensor in enumerate(found))


@torch.no_grad()
def write(sequences: Sequences, path: Path) -> None:
    """Replaces the file in one move, once all of it is on the disk."""
    if not path.parent.is_dir() or path.is_dir():
        raise OSError(f"{path} is a folder" if path.is_dir() else f"{path.parent} is not a folder")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in _tensors(sequences)}
    layers = [*map(_described, sequences.pool.layout if sequences.columns else ())]
    text = json.dumps({"page_size": sequences.pool.page_size, "layers": layers})
    metadata = {"format": _FORMAT, "version": _VERSION, "description": text}
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder, "cache")
        try:
            save_file(tensors, partial, metadata | {"crc32": _checksum(text, tensors)})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"{path} could not be written: {error}") from None
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)


def _checked(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{path} is not a PagedCache's file, or is damaged")
            if (version := metadata.get("version")) != _VERSION:
                raise ValueError(
                    f"{path} is in version {version} of the cache's format, and this torch_pypto "
                    f"reads version {_VERSION}"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from None
    if _checksum(text := metadata.get("description", ""), tensors) != metadata.get("crc32"):
        raise ValueError(f"{path} is damaged: it does not match its checksum")
    return json.loads(text), tensors


def _fill(sequences: Sequences, index: int, saved: Iterator[Tensor]) -> None:
    layer = sequences.pool.layout[index]
    for whole, rows in _places(sequences, index):
        whole[rows] = next(saved).to(layer.device)
    for spec in layer.rings:
        latest, size = next(saved).to(layer.device), rings.capacity(layer.rings[0].history)
        ring, count = latest.new_zeros(len(latest), size, spec.width), latest.shape[1]
        ring[rings.places(ring, sequences.totals, count)] = latest
        sequences.rings.setdefault(index, []).append(ring)
        sequences.peak = sequences.columns + size - count


def read(
    path: Path, page_size: int | None, max_pages: int | None, device: torch.device
) -> Sequences:
    description, tensors = _checked(path)
    sequences = Sequences(pool := PagePool(page_size or description["page_size"], max_pages))
    if not (real := tensors[_REAL]).numel():
        return sequences
    pool.open(tuple(_layout(layer, device) for layer in description["layers"]))
    sequences.origin = str(path)
    with torch.inference_mode(False), torch.no_grad():  # they may outlive the mode
        batch, columns = real.shape
        sequences.commit(sequences.place(batch, columns, None if real.all() else real.clone()))
        for index in range(len(pool.layout)):
            saved = (tensors.pop(f"layers.{index}.{i}") for i in itertools.count())
            _fill(sequences, index, saved)
    return sequences
