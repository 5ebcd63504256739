"""What a PagedCache holds, and in which of its two forms.

Whatever pages cannot do, such as having their keys edited or serving a layer that is not fused, is
done on a DynamicCache that is copied out of them. The next fused step puts that back, if it can.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from torch import Tensor
from transformers import DynamicCache

from ..._runtime.errors import CacheFullError
from .. import compat, handles
from . import conversion, recurrent
from .layout import Layout
from .pool import PagePool
from .reservation import Reservation
from .sequences import Sequences


def _as_it_is(layer: Any) -> Any:
    is_recurrent = type(layer) is recurrent.LAYER
    return recurrent.snapshot(layer) if is_recurrent else compat.shallow_copy(layer)


class Contents:
    def __getstate__(self) -> tuple[Any, ...]:
        with self._pool.lock:
            sequences, *rest = self._state()
            return conversion.alone(sequences), *rest

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._sequences: Sequences = state[0]
        self._dynamic: Any = state[1]  # while there is one, it is the truth and the pages are not
        self._real: Tensor | None = state[2]  # which of its first columns are not padding
        self._step: Reservation | None = None
        self._undoable: int | None = None  # tokens of each step, while the past is recorded
        self.compiled_pass: Any = None  # what a graph's ops hand on within a step
        self._handle = handles.new(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def __copy__(self) -> Self:
        other = type(self).__new__(type(self))
        with self._pool.lock:
            sequences, dynamic, real = self._state()
            other.__setstate__((sequences.fork(), copy.deepcopy(dynamic), real))
        other._undoable = self._undoable
        return other

    def _state(self) -> tuple[Sequences, Any, Tensor | None]:
        if self._update_pages():
            return self._sequences, None, None
        return Sequences(self._pool), self._dynamic, self._real

    def __len__(self) -> int:
        return len(self._pool.layout if self._dynamic is None else self._dynamic.layers)

    @property
    def batch_size(self) -> int:
        if self._dynamic is None:
            return len(self._sequences.tables)
        filled = (each for each in self._dynamic.layers if each.get_seq_length())
        return next((len(conversion.tensors(each)[0]) for each in filled), 0)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._dynamic is not None:
            return int(self._dynamic.get_seq_length(layer_idx))
        if self._step is not None and layer_idx in self._step.written:
            return self._sequences.columns + self._step.placement.tokens
        return self._sequences.columns

    @property
    def _pool(self) -> PagePool:
        return self._sequences.pool

    @property
    def is_paged(self) -> bool:
        return self._dynamic is None

    @property
    def real(self) -> Tensor | None:
        """bool [batch, its first columns]: false for padding, whose keys were never stored."""
        if self._dynamic is None:
            return self._sequences.real
        is_known = self._real is not None and len(self._real) == self.batch_size
        fits = is_known and self._real.shape[1] <= self.get_seq_length()  # type: ignore[union-attr]
        return self._real if fits else None

    def unpaged(self, config: Any = None) -> Any:
        """The DynamicCache that holds it all from now on. An empty one has `config`'s layers."""
        with self._pool.lock:
            if self._dynamic is None:
                step, dynamic = self._step, DynamicCache()
                if self._sequences.columns or step is not None or config is None:
                    dynamic.layers = conversion.to_layers(self._sequences, step)
                else:
                    dynamic = DynamicCache(config=config)
                self._record(dynamic)
                wrote = step is not None and step.written
                real = step.placement.real if step and wrote else self._sequences.real
                self._dynamic, self._real, self._step = dynamic, real, None
            return self._dynamic

    @property
    def undoable(self) -> int | None:
        """How many of a step's tokens `crop` can take back, or None if no past is recorded."""
        return self._undoable

    @undoable.setter
    def undoable(self, tokens: int | None) -> None:
        self._undoable = tokens
        if self._dynamic is not None:
            self._record(self._dynamic)

    def _record(self, dynamic: Any) -> None:
        for layer in dynamic.layers:
            if self._undoable is None and hasattr(layer, "record_past"):
                layer.record_past = False
            elif self._undoable is not None and type(layer) is recurrent.LAYER:
                recurrent.record(layer, self._undoable)
            elif self._undoable is not None and hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording()

    def unpaged_for(self, index: int, batch: int, tokens: int) -> Any:
        """`unpaged()`, if `max_pages` would have room for that many more tokens in a layer."""
        if self._pool.max_pages is not None:
            size, real, columns = self._pool.page_size, self.real, self.get_seq_length(index)
            padding = [0] * batch if real is None else (~real[:, :columns]).sum(1).tolist()
            before, after = (
                sum(-(-(length - each) // size) for each in padding)
                for length in (columns, columns + tokens)
            )
            self._pool.check_room(after - before, before)
        return self.unpaged()

    def reserve(
        self, layout: Layout, batch: int, tokens: int, new: Tensor | None
    ) -> Reservation | None:
        """Pages for a step, or None if pages of this layout cannot hold what is there.

        `new` is a bool [batch, tokens] that is false for padding, or None.
        """
        with self._pool.lock:
            self._step = None  # that of a compiled graph which failed
            is_ready = self._dynamic is None and self._pool.layout == layout
            if not is_ready and self.is_loaded:
                self._take_to(layout)
                is_ready = self._dynamic is None
            if not is_ready and not self._move_to_pages(layout):
                return None
            self._pool.layout = layout  # which is equal, and now quick to compare
            placed = self._sequences.place(batch, tokens, new, self._undoable or 0)
            self._step = Reservation(self._sequences, placed)
            return self._step

    @property
    def is_loaded(self) -> bool:
        """Whether it holds a file's tokens, which may be another model's."""
        return self._sequences.origin is not None

    def of_another_model(self, its: object, wanted: object) -> ValueError:
        return ValueError(
            f"{self._sequences.origin} was saved for another model: {its}, and this one's {wanted}"
        )

    def check_layer_count(self, count: int) -> None:
        if self.is_loaded and count != len(self):
            raise self.of_another_model(f"its cache has {len(self)} layers", f"has {count}")

    def _take_to(self, layout: Layout) -> None:
        """Puts loaded pages where the model is. Raises unless they have its shapes."""
        self.check_layer_count(len(layout))
        for index, (held, wanted) in enumerate(zip(self._pool.layout, layout, strict=True)):
            like = replace(held, device=wanted.device)
            if like not in (wanted, conversion.unnamed(wanted)):
                raise self.of_another_model(f"its layer {index} keeps {held}", f"keeps {wanted}")
        self._pool.move(layout)

    def is_writing(self, step: Reservation) -> bool:
        return self._step is step

    def commit(self, step: Reservation) -> None:
        """Counts the step, unless the cache has left the pages within it."""
        with self._pool.lock:
            if self._step is step and len(step.written) < len(self._pool.layout):
                self.unpaged()  # a layer was left out, and now holds fewer tokens than the others
            elif self._step is step:
                self._sequences.commit(step.placement, step.rings, self._undoable is not None)
                self._step = None

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back what a step has done since."""
        dynamic, real, outer = self._dynamic, self._real, self._step
        if outer is not None:  # a step within a step sees what that has written
            dynamic, real = self.unpaged(), self._real
        layers = [] if dynamic is None else list(map(_as_it_is, dynamic.layers))

        def restore() -> None:
            if dynamic is not None:
                dynamic.layers = layers
            self._dynamic, self._real, self._step = dynamic, real, None

        return restore

    def _move_to_pages(self, layout: Layout) -> bool:
        if any(self.get_seq_length(index) for index in range(len(self))):
            self.unpaged()
            if not self._write_pages(layout) or self._pool.layout != layout:
                return False
        else:
            self._sequences.crop(0)
            self._open(layout)
        self._dynamic = None
        return True

    def _open(self, layout: Layout) -> None:
        """Copies that hold pages of another layout keep their pool."""
        if self._pool.layout != layout:
            pool = self._pool
            pool = PagePool(pool.page_size, pool.max_pages) if pool.held() else pool
            pool.open(layout)
            self._sequences = Sequences(pool)

    def _write_pages(self, preferred: Layout) -> bool:
        """Makes the pages hold what the DynamicCache does, if they can. That stays the truth."""
        layers, real = self._dynamic.layers, self.real
        layout = conversion.layout_of(layers, preferred)
        is_kept = conversion.begins_with(layers, self._sequences)
        if layout is None:
            return is_kept and all(x.get_seq_length() == self._sequences.columns for x in layers)
        if not is_kept or layout != self._pool.layout:
            self._sequences.crop(0)
            self._open(layout)
        if self._sequences.columns < self.get_seq_length():
            conversion.append(layers, self._sequences, real)
        return True

    def _update_pages(self) -> bool:
        """Whether the pages hold it all, once they have been brought up to date."""
        if self._step is not None and self._step.written:
            self.unpaged()
        with suppress(CacheFullError):
            return self._dynamic is None or self._write_pages(self._pool.layout)
        return False

    def _rearrange(self, pages: Callable[[], None], dynamic: Callable[[], None]) -> None:
        with self._pool.lock:
            if self._step is not None:
                self.unpaged()
            if self._update_pages():
                pages()
                self._dynamic = None
            else:
                dynamic()
                self._sequences.crop(0)
