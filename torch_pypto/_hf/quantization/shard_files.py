"""Writes tensors to safetensors shards as they come, so that only one shard is ever in memory."""

import json
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from .readers.files import State

_SINGLE = "model.safetensors"


class Shards:
    """`limit` is in bytes, and only a shard with a single entry exceeds it."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self.written: list[list[str]] = []
        self.bytes = 0
        self._held: State = {}
        self._held_bytes = 0

    def _flush(self) -> None:
        try:
            save_file(self._held, self.folder / str(len(self.written)), {"format": "pt"})
        except SafetensorError as error:  # such as a full disk
            raise OSError(f"the weights could not be written: {error}") from None
        self.written.append(list(self._held))
        self._held, self._held_bytes = {}, 0

    def add(self, tensors: State) -> None:
        """They go to the same shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held and self._held_bytes + size > self.limit:
            self._flush()
        self._held |= tensors
        self._held_bytes += size
        self.bytes += size

    def finish(self) -> None:
        """Names the files, now that their number is known, and writes the index of several."""
        self._flush()
        count, places = len(self.written), dict[str, str]()
        for index, names in enumerate(self.written):
            file = f"model-{index + 1:05}-of-{count:05}.safetensors" if count > 1 else _SINGLE
            (self.folder / str(index)).rename(self.folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            content = {"metadata": {"total_size": self.bytes}, "weight_map": places}
            text = json.dumps(content, indent=2, sort_keys=True)
            (self.folder / f"{_SINGLE}.index.json").write_text(text + "\n")
