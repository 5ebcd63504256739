"""Pages of keys and values, slots of recurrent states, and which of them are free."""

import threading
import weakref
from collections import Counter
from itertools import chain, filterfalse, islice
from typing import Protocol

import torch
from torch import Tensor

from ..._runtime.errors import CacheFullError
from .layout import Layout

PAGE_SIZE = 128  # by default


class Holder(Protocol):
    tables: list[list[int]]
    states: dict[int, list[int]]
    rings: dict[int, list[Tensor]]


class PagePool:
    """A page id names one page in every layer. Copies of a cache share a pool, under `lock`.

    A page is in use while a table of a living holder names it. That is counted when asked, and not
    kept, so that no interrupt or collection can lose a page. So it is with a slot.
    """

    def __init__(self, page_size: int, max_pages: int | None) -> None:
        self.page_size, self.max_pages = page_size, max_pages
        self.size = self.slots = 0
        self.layout: Layout = ()
        self.layers: dict[int, list[Tensor]] = {}  # [pages, rows, heads, width] or [slots, ...]
        self._sizes: dict[int, int] = {}  # what each layer has been grown to
        self.__setstate__({})

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value for name, value in vars(self).items() if name not in ("lock", "holders")
        }

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self.lock = threading.RLock()
        self.holders = weakref.WeakSet[Holder]()

    def held(self) -> Counter[int]:
        """How many sequences hold each page that is in use."""
        return Counter(chain.from_iterable(row for each in self.holders for row in each.tables))

    def check_room(self, count: int, in_use: int) -> None:
        if self.max_pages is not None and in_use + count > self.max_pages:
            raise CacheFullError(
                f"this step needs {count} more pages of {self.page_size} tokens, and {in_use} "
                f"of max_pages={self.max_pages} are in use: crop or reset the cache, or make it "
                "larger"
            )

    def find(self, count: int, held: Counter[int]) -> list[int]:
        """That many free pages. They stay free until a table names them."""
        needed = len(held) + count
        self.check_room(count, len(held))
        if needed > self.size:
            self.size = self.max_pages or max(needed, self.size + self.size // 2)
        return list(islice(filterfalse(held.__contains__, range(self.size)), count))

    @property
    def has_states(self) -> bool:
        return any(layer.states for layer in self.layout)

    def find_slots(self, count: int) -> list[int]:
        held = {slot for each in self.holders for row in each.states.values() for slot in row}
        if len(held) + count > self.slots:
            self.slots = max(len(held) + count, self.slots + self.slots // 2)
        return list(islice(filterfalse(held.__contains__, range(self.slots)), count))

    def copy(self, source: int, target: int) -> None:
        for index, layer in enumerate(self.layout):
            for tensor in self.pages(index) if layer.specs else ():
                tensor[target] = tensor[source]

    def pages(self, layer: int) -> list[Tensor]:
        """The layer's tensors, first grown to the pool's size: one at a time, for a low peak."""
        size = self.slots if self.layout[layer].states else self.size
        if self._sizes.get(layer) != size:  # which is quicker to ask than a tensor
            self.layers[layer] = [_grown(each, max(size, 1)) for each in self.layers[layer]]
            self._sizes[layer] = size
        return self.layers[layer]

    def open(self, layout: Layout) -> None:
        """While no page is in use."""
        for rate in sorted({spec.rate for layer in layout for spec in layer.specs}):
            if self.page_size % rate:
                raise ValueError(
                    f"page_size is {self.page_size}, and this model compresses tokens in groups "
                    f"of {rate}: make it a multiple of that"
                )
        layers: dict[int, list[Tensor]] = {}
        for index, layer in enumerate(layout):
            like = torch.empty(0, dtype=layer.dtype, device=layer.device)
            shapes = [(self.page_size // s.rate, s.heads or 1, s.width) for s in layer.paged]
            layers[index] = [like.new_empty(0, *shape) for shape in shapes]
            layers[index] += [like.new_empty(0, *s.shape, dtype=s.dtype) for s in layer.states]
        self.layout, self.layers, self._sizes, self.size, self.slots = layout, layers, {}, 0, 0

    def move(self, layout: Layout) -> None:
        """To a layout of the same shapes, which may be on other devices."""
        with torch.inference_mode(False):  # they may outlive the mode
            for held in (self.layers, *(each.rings for each in self.holders)):
                for index, tensors in held.items():
                    held[index] = [tensor.to(layout[index].device) for tensor in tensors]
        self.layout = layout


def _grown(tensor: Tensor, size: int) -> Tensor:
    if len(tensor) >= size:
        return tensor
    with torch.inference_mode(False), torch.no_grad():  # it may outlive the mode that it grew in
        grown = torch.empty(size, *tensor.shape[1:], dtype=tensor.dtype, device=tensor.device)
        grown[: len(tensor)] = tensor
    return grown
