"""A checkpoint's JSON and safetensors files. Every error names its file."""

import json
import math
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

State = dict[str, Tensor]
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_LENGTH_BYTES = 8  # before a file's header
_MAPPED_BYTES = 1 << 24  # of a file, that are resident while they are copied


class Stored(NamedTuple):
    """A tensor in a file, under the name that it has there."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    file: Path
    offset: int

    @property
    def is_float(self) -> bool:
        """Whether it holds numbers, rather than codes or indices."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def read(self, *index: slice) -> Tensor:
        """A copy of a part. safetensors' own map would keep every page that was read in memory."""
        if not (size := math.prod(self.shape) * self.dtype.itemsize):
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")[index]
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with self.file.open("rb") as file:
            start = self.offset - lead
            pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=start)
        # As bytes, since a file need not align its tensors.
        whole = torch.frombuffer(pages, dtype=torch.uint8, offset=lead).view(*self.shape, -1)
        part = torch.atleast_2d(whole[index])
        copy = torch.empty(part.shape, dtype=torch.uint8, device="cpu")
        step = max(_MAPPED_BYTES // part.stride(0), 1)
        for to, source in zip(copy.split(step), part.split(step), strict=True):
            to.copy_(source)
            pages.madvise(mmap.MADV_DONTNEED)
        return copy.view(self.dtype).view(whole[index].shape[:-1])


Tensors = dict[str, Stored]


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def only(folder: Path, pattern: str) -> Path | None:
    found = sorted(folder.glob(pattern))
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ValueError(f"{folder} must hold one {pattern}, and holds {names}")
    return found[0] if found else None


def shards(folder: Path, *stems: str) -> list[Path]:
    """Those of the first stem that has any."""
    for stem in stems:
        if (whole := folder / f"{stem}.safetensors").is_file():  # as transformers prefers it
            return [whole]
        if index := only(folder, f"{stem}.safetensors.index.json"):
            places = read_json(index).get("weight_map")
            if not isinstance(places, dict) or not places:
                raise ValueError(f"{index} has no weight_map")
            return [folder / name for name in sorted({Path(str(x)).name for x in places.values()})]
        if single := only(folder, f"{stem}.safetensors"):
            return [single]
    return []


def _tensors_of(shard: Path) -> Tensors:
    if not shard.is_file():
        raise FileNotFoundError(f"the shard {shard} is missing")
    try:
        safe_open(shard, "numpy")  # checks the header against the file
    except SafetensorError as error:
        raise ValueError(f"{shard} is damaged or cut short: {error}") from None
    with shard.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        start, found = file.tell(), {}
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise ValueError(f"{name} in {shard} is {entry['dtype']}, which is not read")
        offset = start + entry["data_offsets"][0]
        found[name] = Stored(name, DTYPES[entry["dtype"]], tuple(entry["shape"]), shard, offset)
    return found


def list_tensors(folder: Path, *stems: str) -> Tensors:
    """Reads only the headers."""
    if not (files := shards(folder, *stems)):
        raise FileNotFoundError(f"{folder} holds no {stems[0]}.safetensors, and no index of shards")
    return {name: stored for file in files for name, stored in _tensors_of(file).items()}
