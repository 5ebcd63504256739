"""All that differs between the transformers versions that are supported."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutputWithPast

# What `forward` and `generate` call the cache. The old name is still accepted beside the new one.
OLD_CACHE = "past_key_values"
CACHE = (
    "cache"
    if "cache" in {f.name for f in dataclasses.fields(BaseModelOutputWithPast)}
    else OLD_CACHE
)
_IS_5 = not transformers.__version__.startswith("4.")
# Before 5.0, loading makes a float twin of each weight, and rounds scales to 16 bits.
LOADS_INT8 = _IS_5
# Before 5.0, `crop(0)` asks for a length of 0.
CROPS_BY_COUNT = _IS_5
# Before 5.0, a static cache does not count its tokens.
COUNTS_STATIC = _IS_5
# Functions that go by another name than they were defined with.
ALIASES = {} if _IS_5 else {"sdpa_mask": "sdpa_mask_recent_torch"}


def given_cache(kwargs: Mapping[str, Any]) -> Any:
    cache = kwargs.get(CACHE)
    return kwargs.get(OLD_CACHE) if cache is None else cache


def parameters(kind: Any) -> tuple[str, ...]:
    """Those of a class's `forward` that can be given by position."""
    function = kind.forward
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    code = function.__code__
    return code.co_varnames[1 : code.co_argcount]


def cache_position(kwargs: Mapping[str, Any]) -> Any:
    """Before 5.0, the model is told which columns a step's tokens are."""
    return None if _IS_5 else kwargs.get("cache_position")


def layer_type(config: Any, layer: Any, index: int) -> str:
    """The name of a layer's mask, which the decoder once asked of the layer."""
    return layer.attention_type if "attention_type" in vars(layer) else config.layer_types[index]


def cache_layer(cache: Any, index: int) -> Any:
    """None if there is no cache, or it has yet to make that layer."""
    return cache.layers[index] if cache is not None and index < len(cache.layers) else None


def query_length(query: int | torch.Tensor) -> int:
    """`get_mask_sizes` was once given the queries' positions, and is now given their number."""
    return query.shape[0] if isinstance(query, torch.Tensor) and query.dim() else query  # type: ignore[return-value]


def mask_sizes(layer: Any, tokens: int) -> tuple[int, int]:
    """How many keys a cache layer gives a step of so many tokens, and the first one's column."""
    return layer.get_mask_sizes(tokens if _IS_5 else torch.empty(tokens, device="meta"))


def shallow_copy(layer: Any) -> Any:
    """A cache layer as it is now. A step replaces its tensors, or writes past what they hold."""
    other = copy.copy(layer)
    for name, value in vars(layer).items():
        if isinstance(value, dict):
            vars(other)[name] = copy.copy(value)
    return other


def cropped_length(argument: int, length: int) -> int:
    """`crop(-n)` removes n tokens. Older versions also ask for a length with `crop(n)`."""
    return min(argument, length) if argument > 0 else max(length + argument, 0)


def is_capturing_hook(hook: Any) -> bool:
    """Since 5.0, asking for hidden states once leaves these on every attention module for good."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def is_batching_cache(cache: Any) -> bool:
    """Whether it is the cache of `generate_batch`."""
    return type(cache).__name__ == "PagedAttentionCache"


def is_probe_cache(cache: Any) -> bool:
    """`generate_batch` first calls the model with this, only to see the shapes of the keys."""
    return type(cache).__name__ == "HookedDummyCache"


def batching_allocator(cache: Any, layer: int) -> Any:
    """What holds a layer's pages in `generate_batch`, or None if they cannot be read in place."""
    allocator = getattr(cache, "layer_to_allocator", {}).get(layer)
    return allocator if type(allocator).__name__ == "FullAttentionCacheAllocator" else None


def update(cache: Any, new: list[torch.Tensor], layer: int, positions: torch.Tensor | None) -> Any:
    """Appends keys and values. A static cache once had to be told where."""
    return cache.update(new[0], new[1], layer, {"cache_position": positions})
