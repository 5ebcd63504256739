"""A checkpoint's JSON and safetensors files. Every error names its file."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

State = dict[str, Tensor]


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


def _shards(folder: Path, stems: tuple[str, ...]) -> list[Path]:
    for stem in stems:
        if index := only(folder, f"{stem}.safetensors.index.json"):
            places = read_json(index).get("weight_map")
            if not isinstance(places, dict) or not places:
                raise ValueError(f"{index} has no weight_map")
            return [folder / Path(str(name)).name for name in dict.fromkeys(places.values())]
        if single := only(folder, f"{stem}.safetensors"):
            return [single]
    raise FileNotFoundError(f"{folder} holds no {stems[0]}.safetensors, and no index of shards")


def read_tensors(folder: Path, *stems: str) -> State:
    """Maps the files of the first stem that has any. Nothing is read until it is used."""
    state: State = {}
    for shard in _shards(folder, stems):
        if not shard.is_file():
            raise FileNotFoundError(f"the shard {shard} is missing")
        try:
            state |= load_file(shard)
        except SafetensorError as error:
            raise ValueError(f"{shard} is damaged or cut short: {error}") from None
    return state
