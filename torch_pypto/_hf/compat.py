"""All that differs between the transformers versions that are supported."""

import dataclasses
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
# Before 5.0, loading makes a float twin of each weight, and rounds scales to 16 bits.
LOADS_INT8 = not transformers.__version__.startswith("4.")


def given_cache(kwargs: dict[str, Any]) -> Any:
    cache = kwargs.get(CACHE)
    return kwargs.get(OLD_CACHE) if cache is None else cache


def query_length(query: int | torch.Tensor) -> int:
    """`get_mask_sizes` was once given the queries' positions, and is now given their number."""
    return query.shape[0] if isinstance(query, torch.Tensor) and query.dim() else query  # type: ignore[return-value]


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
