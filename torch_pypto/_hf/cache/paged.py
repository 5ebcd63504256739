"""PagedCache: a transformers Cache in the layout that the fused ops read."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from .. import compat
from .contents import Contents
from .layers import LayerView, LayerViews, refuse
from .pool import PagePool
from .sequences import Sequences


class PagedCache(Contents, Cache):
    """Keys and values in pages of `page_size` tokens, taken as needed and shared until written.

    With `max_pages`, the pool has that fixed size, and a step that does not fit raises
    `CacheFullError`. `copy.deepcopy` shares the pages and the pool, so it costs no memory.
    """

    offloading = False
    layer_class_to_replicate = None
    max_cache_len = -1  # PEFT asks any cache that is not a DynamicCache

    def __init__(self, *, page_size: int = 128, max_pages: int | None = None) -> None:
        for name, value in (
            ("page_size", page_size),
            ("max_pages", 1 if max_pages is None else max_pages),
        ):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer and is {value!r}")
        self.__setstate__((Sequences(PagePool(page_size, max_pages)), None, None))

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.batch_size} x {self.get_seq_length()} tokens, "
            f"{self.pages_in_use} pages of {self._pool.page_size})"
        )

    @property
    def pages_in_use(self) -> int:
        """By this cache and its copies. A page counts once, however many layers there are."""
        with self._pool.lock:
            if self._step is None:
                self._update_pages()
            return len(self._pool.held())

    @property
    def layers(self) -> list[LayerView]:  # type: ignore[override]
        return LayerViews(LayerView(self, index) for index in range(len(self)))

    layers = layers.setter(refuse)  # type: ignore

    @property
    def is_compileable(self) -> bool:
        return False

    @property
    def is_croppable(self) -> bool:
        return True

    @property
    def is_sliding(self) -> list[bool]:
        return [] if self._dynamic is None else self._dynamic.is_sliding  # the layers are alike

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self)  # asked at every step; `layers` takes far longer

    is_dummy = is_linear

    def __iter__(self) -> Iterator[Any]:
        return ((layer.keys, layer.values) for layer in self.layers)

    def __getitem__(self, layer_idx: int) -> tuple[Tensor, Tensor]:
        return self.layers[layer_idx].keys, self.layers[layer_idx].values

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        if self._dynamic is not None:
            return self._dynamic.get_mask_sizes(query_length, layer_idx)
        past, layout = self.get_seq_length(layer_idx), self._pool.layout
        first = max(past - layout[0].window + 1, 0) if layout and layout[0].window else 0
        return past - first + compat.query_length(query_length), first

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    get_max_cache_shape = get_max_length

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        dynamic = self.unpaged_for(layer_idx, len(key_states), key_states.shape[2])
        return dynamic.update(key_states, value_states, layer_idx, *args, **kwargs)

    def _compressing(self, layer_idx: int) -> Any:
        dynamic = self.unpaged()
        if layer_idx >= len(self) or not hasattr(dynamic.layers[layer_idx], "compressed_states"):
            raise ValueError(
                "a PagedCache learns of this model's compressed or indexed keys from `patch`: "
                "patch the model, or use a DynamicCache"
            )
        return dynamic

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update_compressed_states(
        self, states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        return self._compressing(layer_idx).update_compressed_states(
            states, layer_idx, *args, **kwargs
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Any:
        return self._compressing(layer_idx).get_compression_tail(layer_idx, name)

    def early_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Pages are taken as tokens arrive."""

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Assisted decoding asks for this before it crops. Pages need no preparation."""
        self._records_past = True
        if self._dynamic is not None:
            self._dynamic.activate_past_recording(**kwargs)

    def reset(self) -> None:
        with self._pool.lock:
            self._sequences.crop(0)
            self._dynamic = self._real = self._step = None

    def crop(self, tokens_to_remove: int) -> None:
        length = self.get_seq_length()
        kept = compat.cropped_length(int(tokens_to_remove), length)

        def crop_dynamic() -> None:
            real = self.real
            if kept < length or compat.CROPS_BY_COUNT:
                self._dynamic.crop(kept - length)
            self._real = None if real is None else real[:, :kept]

        self._rearrange(lambda: self._sequences.crop(kept), crop_dynamic)

    def batch_select_indices(self, indices: Tensor) -> None:
        if not self.batch_size or not self.get_seq_length():
            return
        rows = torch.arange(self.batch_size, device="cpu")[torch.as_tensor(indices).cpu()]

        def select_dynamic() -> None:
            real = self.real
            self._dynamic.batch_select_indices(rows)
            self._real = None if real is None else real[rows]

        self._rearrange(lambda: self._sequences.select(rows.tolist()), select_dynamic)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))
