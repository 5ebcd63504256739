"""Pages of keys and values, counted by how many sequences hold each."""

import threading
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import CacheFullError


class Pages(NamedTuple):
    """One layer's [pages, page_size, kv_heads, head_dim] tensors."""

    keys: Tensor
    values: Tensor


class PagePool:
    """A page id names one page in every layer. Copies of a cache share a pool, under `lock`."""

    def __init__(self, page_size: int, max_pages: int | None) -> None:
        self.page_size, self.max_pages = page_size, max_pages
        self.lock = threading.RLock()
        self.holders: list[int] = []
        self.layers: dict[int, Pages] = {}
        self._free: list[int] = []
        # The garbage collector may run in the middle of any method, so it only leaves a note.
        self.abandoned: deque[list[list[int]]] = deque()

    @property
    def used(self) -> int:
        self.collect()
        return len(self.holders) - len(self._free)

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                self._free.append(page)

    def take(self, count: int) -> list[int]:
        """All of them or none."""
        used = self.used
        if self.max_pages is not None and used + count > self.max_pages:
            raise CacheFullError(
                f"this step needs {count} more pages of {self.page_size} tokens, and {used} of "
                f"max_pages={self.max_pages} are in use: crop or reset the cache, or make it larger"
            )
        if count > len(self._free):
            size = len(self.holders)
            grown = self.max_pages or max(used + count, size + size // 2)
            self._free[:0] = reversed(range(size, grown))
            self.holders += [0] * (grown - size)
        pages = [self._free.pop() for _ in range(count)]
        self.hold(pages)
        return pages

    def copy(self, source: int, target: int) -> None:
        for layer in self.layers:
            for tensor in self.pages(layer):
                tensor[target] = tensor[source]

    def pages(self, layer: int) -> Pages:
        """The layer's tensors, first grown to the pool's size: one at a time, for a low peak."""
        pages = self.layers[layer]
        if len(pages.keys) < max(len(self.holders), 1):
            pages = self.layers[layer] = Pages(*map(self._grown, pages))
        return pages

    def open(self, layer: int, key: tuple[int, int], value: tuple[int, int], like: Tensor) -> None:
        """Gives a layer its (kv_heads, head_dim), dtype and device, at its first use."""
        self.layers[layer] = Pages(
            *(like.new_empty(0, self.page_size, *shape) for shape in (key, value))
        )

    def _grown(self, tensor: Tensor) -> Tensor:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
        ):  # it may outlive the mode that it grew in
            shape = (max(len(self.holders), 1), *tensor.shape[1:])
            grown = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
            grown[: len(tensor)] = tensor
        return grown

    def collect(self) -> None:
        """Takes back the pages of caches that no longer exist."""
        while self.abandoned:
            for pages in self.abandoned.popleft():
                self.release(pages)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, lock=threading.RLock())
