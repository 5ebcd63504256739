"""PagedCache: a transformers Cache in the layout that the fused ops read."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from . import compat, handles
from .pool import PagePool
from .sequences import Placement, Sequences


class _Layer:
    """A layer as other caches show it. Reading `keys` or `values` copies them out of the pages."""

    is_sliding = is_compileable = False
    is_initialized = is_croppable = True

    def __init__(self, cache: "PagedCache", index: int) -> None:
        self._cache, self._index = cache, index

    @property
    def keys(self) -> Tensor:
        return self._cache._dense(self._index, 0)

    @property
    def values(self) -> Tensor:
        return self._cache._dense(self._index, 1)

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length()


class PagedCache(Cache):
    """Keys and values in pages of `page_size` tokens, taken as needed and shared until written.

    With `max_pages`, the pool has that fixed size, and a step that does not fit raises
    `CacheFullError`. `copy.deepcopy` shares the pages and the pool, so it costs no memory.
    """

    offloading = False
    layer_class_to_replicate = None

    def __init__(self, *, page_size: int = 128, max_pages: int | None = None) -> None:
        for name, value in (
            ("page_size", page_size),
            ("max_pages", 1 if max_pages is None else max_pages),
        ):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer and is {value!r}")
        self.__setstate__({"_sequences": Sequences(PagePool(page_size, max_pages))})

    def __getstate__(self) -> dict[str, Any]:
        return {"_sequences": self._sequences}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._sequences: Sequences = state["_sequences"]
        self._pool = self._sequences.pool
        self._step: Any = None  # a patched model's step, while it runs
        self._placement: Placement | None = None
        self._written: set[int] = set()  # the layers that `update` has written the placement to
        self._handle = handles.new(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        return copy.copy(self)

    def __copy__(self) -> "PagedCache":
        other = type(self).__new__(type(self))
        with self._pool.lock:
            other.__setstate__({"_sequences": self._sequences.fork()})
        return other

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.batch_size} x {self.get_seq_length()} tokens, "
            f"{self.pages_in_use} pages of {self._pool.page_size})"
        )

    @property
    def pages_in_use(self) -> int:
        """By this cache and its copies. A page counts once, however many layers there are."""
        with self._pool.lock:
            return len(self._pool.held())

    # What follows is transformers' Cache interface.

    @property
    def layers(self) -> list[_Layer]:  # type: ignore[override]
        return [_Layer(self, index) for index in sorted(self._pool.layers)]

    @property
    def batch_size(self) -> int:
        return len(self._sequences.tables)

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return True

    @property
    def is_sliding(self) -> list[bool]:
        return []  # every layer keeps its whole context, whatever window it reads

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self._pool.layers)  # asked at every step; `layers` takes far longer

    is_dummy = is_linear

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((layer.keys, layer.values) for layer in self.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._sequences.columns

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        return self._sequences.columns + compat.query_length(query_length), 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    get_max_cache_shape = get_max_length

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """For a layer that is not fused: stores the new tokens, and returns a dense copy of all."""
        return torch.compiler.disable(self._update)(key_states, value_states, layer_idx)

    def update_compressed_states(self, *args: Any, **kwargs: Any) -> Tensor:
        raise ValueError(
            "a PagedCache holds this model's compressed or indexed keys only while the model is "
            "patched and all its layers fuse: use a DynamicCache"
        )

    get_compression_tail = update_compressed_states

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Assisted decoding asks for this before it crops, which needs no preparation here."""

    def reset(self) -> None:
        with self._pool.lock:
            self._sequences.crop(0)
            self._placement = None

    def crop(self, tokens_to_remove: int) -> None:
        with self._pool.lock:
            self._sequences.crop(
                compat.cropped_length(int(tokens_to_remove), self._sequences.columns)
            )
            self._placement = None

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._sequences.columns:
            rows = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()]
            with self._pool.lock:
                self._sequences.select(rows.tolist())
                self._placement = None

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))

    def _update(self, keys: Tensor, values: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        batch, _, each, _ = keys.shape
        with self._pool.lock:
            if self._step is None and (self._placement is None or layer in self._written):
                # An unpatched model says nothing of padding, nor of where a step ends.
                self._placement, self._written = self._sequences.place(batch, each, None), set()
                self._sequences.commit(self._placement)
            placement = self._placement
            assert placement is not None
            self._written.add(layer)
            if layer not in self._pool.layers:
                self._pool.open(layer, [(1, *x.shape[1::2]) for x in (keys, values)], keys)
            past = self._sequences.columns - (each if self._step is None else 0)
            (rows,) = (placement.slots >= 0).nonzero(as_tuple=True)
            dense = []
            for which, (new, pages) in enumerate(
                zip((keys, values), self._pool.pages(layer), strict=True)
            ):
                tokens = new.detach().transpose(1, 2).flatten(0, 1)
                pages.flatten(0, 1)[placement.slots[rows].long()] = tokens[rows].to(pages.dtype)
                dense.append(
                    torch.cat([self._dense(layer, which)[:, :, :past].to(new.dtype), new], 2)
                )
        return dense[0], dense[1]

    def _dense(self, layer: int, which: int) -> Tensor:
        """[batch, kv_heads, columns, head_dim], with zeros for padding."""
        with self._pool.lock:
            sequences, pages = self._sequences, self._pool.pages(layer)[which]
            dense = pages.new_zeros(self.batch_size, sequences.columns, *pages.shape[2:])
            for row, (table, total) in enumerate(
                zip(sequences.tables, sequences.totals, strict=True)
            ):
                columns = slice(None) if sequences.real is None else sequences.real[row]
                dense[row, columns] = pages[table].flatten(0, 1)[:total]
        return dense.transpose(1, 2)
