"""`PagedCache.layers`, which leaves the pages alone until keys or values are wanted."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from transformers.cache_utils import DynamicLayer

if TYPE_CHECKING:
    from .paged import PagedCache

_CONTENTS = {"keys", "values", "compressed_states", "compression_tails", *dir(DynamicLayer)}
_CONTENTS |= {"dtype", "device", "cumulative_length", "sliding_window"}
_CONTENTS |= {"conv_states", "recurrent_states", "has_previous_state", "increase_count"}


class LayerView:
    """Stands for one of transformers' cache layers."""

    __slots__ = ("_cache", "_index")
    is_compileable = False
    is_croppable = supports_early_init = True

    def __init__(self, cache: "PagedCache", index: int) -> None:
        object.__setattr__(self, "_cache", cache)
        object.__setattr__(self, "_index", index)

    @property
    def is_initialized(self) -> bool:
        return self.get_seq_length() > 0

    @property
    def record_past(self) -> bool:
        return self._cache.undoable is not None

    def get_seq_length(self) -> int:
        return self._cache.get_seq_length(self._index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or (name not in _CONTENTS and self._cache.is_paged):
            raise AttributeError(f"a layer of a PagedCache has no attribute {name!r}")
        return getattr(self._cache.unpaged().layers[self._index], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "record_past":  # which `generate` clears, layer by layer
            self._cache.undoable = (self._cache.undoable or 0) if value else None
        elif name not in _CONTENTS or callable(value):
            refuse()
        else:
            setattr(self._cache.unpaged().layers[self._index], name, value)


def refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "the keys and values of a PagedCache can be changed, but not its layers: use a DynamicCache"
    )


class LayerViews(list[LayerView]):
    _refuse: Callable[..., Any] = refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = reverse = sort = _refuse
