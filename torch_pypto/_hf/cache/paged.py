"""PagedCache: a transformers Cache in the layout that the fused ops read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

from .. import compat
from . import files, recurrent
from .contents import Contents
from .layers import LayerView, LayerViews, refuse
from .pool import PAGE_SIZE, PagePool
from .sequences import Sequences


def _check_sizes(**sizes: object) -> None:
    for name, value in sizes.items():
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a positive integer and is {value!r}")


class PagedCache(Contents, Cache):
    """Keys and values in pages of `page_size` tokens, taken as needed and shared until written.

    With `max_pages`, the pool has that fixed size, and a step that does not fit raises
    `CacheFullError`. `copy.deepcopy` shares the pages and the pool, so it costs no memory.
    """

    offloading = False
    layer_class_to_replicate = None
    max_cache_len = -1  # PEFT asks any cache that is not a DynamicCache

    def __init__(self, *, page_size: int = PAGE_SIZE, max_pages: int | None = None) -> None:
        _check_sizes(page_size=page_size, max_pages=1 if max_pages is None else max_pages)
        self.__setstate__((Sequences(PagePool(page_size, max_pages)), None, None))

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes this cache's tokens as safetensors. The file is replaced whole, or not at all."""
        with self._pool.lock:
            sequences, dynamic, _ = self._state()
            if dynamic is not None and any(map(self.get_seq_length, range(len(self)))):
                raise ValueError(
                    "only what pages can hold is saved, and this cache has left them: its layers "
                    "differ in length, it is beyond max_pages, or a step that needs pages was not "
                    "fused. Use torch.save"
                )
            files.write(sequences, Path(file))

    @classmethod
    def load(
        cls,
        file: str | os.PathLike[str],
        *,
        page_size: int | None = None,
        max_pages: int | None = None,
        device: str | torch.device = "cpu",
    ) -> Self:
        """What `save` wrote, by default in pages of the same size.

        Its first fused step moves it to the model's devices, or raises if the model has other
        shapes.
        """
        sizes = {"page_size": page_size, "max_pages": max_pages}
        _check_sizes(**{name: size for name, size in sizes.items() if size is not None})
        device = torch.empty(0, device=device).device  # with its index, as a layout has it
        cache = cls.__new__(cls)
        cache.__setstate__((files.read(Path(file), page_size, max_pages, device), None, None))
        return cache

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
        if self._dynamic is not None:
            return [type(each) is recurrent.LAYER for each in self._dynamic.layers]
        return [bool(each.states) for each in self._pool.layout]

    @property
    def is_dummy(self) -> list[bool]:
        return [False] * len(self)  # asked at every step; `layers` takes far longer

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
        if self.is_loaded:
            self._check_keys(layer_idx, key_states)
        return dynamic.update(key_states, value_states, layer_idx, *args, **kwargs)

    def _check_keys(self, index: int, keys: Tensor) -> None:
        """An unfused model shows its shapes only a layer at a time."""
        if index >= len(self):
            raise self.of_another_model(f"its cache has {len(self)} layers", "has more")
        held = getattr(self._dynamic.layers[index], "keys", None)
        its, wanted = (
            "no keys" if x is None else f"keys of {x.shape[1]} x {x.shape[3]} in {x.dtype}"
            for x in (held, keys)
        )
        if its != wanted:
            raise self.of_another_model(f"its layer {index} has {its}", f"has {wanted}")

    def _with_layer(self, layer_idx: int, attribute: str, what: str) -> Any:
        dynamic = self.unpaged()
        if layer_idx >= len(self) or not hasattr(dynamic.layers[layer_idx], attribute):
            raise ValueError(
                f"a PagedCache learns of this model's {what} from `patch`: "
                "patch the model, or use a DynamicCache"
            )
        return dynamic

    def _compressing(self, layer_idx: int) -> Any:
        return self._with_layer(layer_idx, "compressed_states", "compressed or indexed keys")

    def _recurrent(self, layer_idx: int) -> Any:
        return self._with_layer(layer_idx, "recurrent_states", "recurrent states")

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

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._recurrent(layer_idx).get_conv_state(layer_idx, state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Any:
        return self._recurrent(layer_idx).get_recurrent_state(layer_idx, state_idx)

    def update_conv_state(
        self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Any:
        update = self._recurrent(layer_idx).update_conv_state
        return update(conv_states, layer_idx, state_idx, **kwargs)

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Any:
        update = self._recurrent(layer_idx).update_recurrent_state
        return update(recurrent_states, layer_idx, state_idx, **kwargs)

    def has_previous_state(
        self, layer_idx: int | None = None, state_idx: int | None = None
    ) -> bool:
        return self.get_seq_length(max(len(self) - 1, 0) if layer_idx is None else layer_idx) > 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return self.undoable is not None

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self.undoable or 0

    def early_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Pages are taken as tokens arrive."""

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """Lets `crop` take back whole steps, and that many of a step's last tokens.

        Assisted decoding asks for this. Only recurrent states need it.
        """
        self.undoable = recurrent_states_to_keep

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
            for layer in self._dynamic.layers:
                is_recurrent = type(layer) is recurrent.LAYER
                (layer.reorder_cache if is_recurrent else layer.batch_select_indices)(rows)
            self._real = None if real is None else real[rows]

        self._rearrange(lambda: self._sequences.select(rows.tolist()), select_dynamic)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch_size).repeat_interleave(repeats))
