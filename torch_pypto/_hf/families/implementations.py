"""The functions that transformers looks up by name, which anyone may register or replace."""

import sys
from typing import Any

from transformers import activations, cache_utils, masking_utils, modeling_utils

from ..._host import Watch
from ..._runtime.errors import DeclinedError, Reason
from .. import compat, provenance
from ..cache import recurrent as recurrent_cache
from ..provenance import Code

# Those that add the model's mask to their scores. The others fuse only on a PagedCache.
MASKED = ("sdpa", "eager")
FLASH = ("flash_attention_2", "flash_attention_3", "flash_attention_4")

_INTEGRATIONS = "transformers.integrations"
_ATTENTION = {
    "sdpa": ("sdpa_attention", "sdpa_attention_forward"),
    "paged|eager": ("eager_paged", "eager_paged_attention_forward"),
    "flex_attention": ("flex_attention", "flex_attention_forward"),
    **dict.fromkeys(FLASH, ("flash_attention", "flash_attention_forward")),
}
_EXPERTS = ("auto", "grouped_mm", "batched_mm")
UNPAGED_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
)
# The decorator of the convolution reads this argument, and decorators are not followed.
_PACKED_SEQUENCES = Code(None)
_PACKED_SEQUENCES.words.add("seq_idx")


def _registered(registry: Any, name: str, watch: Watch) -> Any:
    watch.contents(registry._local_mapping)
    watch.contents(registry._global_mapping)
    return registry.get(name)


def _unknown(what: str, name: str) -> DeclinedError:
    return DeclinedError(
        Reason.MODULE,
        f"the {what} implementation {name!r} is not a known one: load the model with the default",
    )


def attention(name: str, watch: Watch) -> list[Code]:
    """What runs between a layer's projections: the attention function, and the cache's update."""
    function = _registered(modeling_utils.ALL_ATTENTION_FUNCTIONS, name, watch)
    kinds = cache_utils.DynamicCache, cache_utils.StaticCache, *UNPAGED_LAYERS
    codes = [provenance.of_class(x, "update", "get_seq_length", "get_mask_sizes") for x in kinds]
    if name == "eager" and function is None:  # the modeling module's own
        return codes
    if name not in _ATTENTION:
        raise _unknown("attention", name)
    module, own = _ATTENTION[name]
    label = f"the attention implementation {name!r}"
    return [*codes, provenance.of_function(function, f"{_INTEGRATIONS}.{module}", own, label)]


def recurrent(watch: Watch) -> list[Code]:
    """What a recurrent layer runs beyond its module's code: SiLU by name, and the cache's."""
    watch.contents(activations.ACT2FN)
    if activations.ACT2FN.get("silu") is not activations.SiLUActivation:
        raise DeclinedError(Reason.MODULE, 'ACT2FN["silu"] was replaced')
    caches = cache_utils.DynamicCache, cache_utils.StaticCache
    return [
        _PACKED_SEQUENCES,
        provenance.of_class(activations.SiLUActivation, "forward"),
        provenance.of_class(recurrent_cache.LAYER, *recurrent_cache.UPDATES),
        *(provenance.of_class(kind, *recurrent_cache.METHODS) for kind in caches),
    ]


def mask(name: str, watch: Watch) -> list[Code]:
    """What builds the mask for that attention implementation."""
    function = _registered(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, name, watch)
    if name == "paged|eager" and function is None:
        return []
    own = f"{name.rstrip('_234')}_mask"
    own = compat.ALIASES.get(own, own)
    label = f"the mask function of {name!r}"
    return [provenance.of_function(function, masking_utils.__name__, own, label)]


def experts(name: str | None, kind: type, watch: Watch) -> list[Code]:
    """What experts of that class run in place of their own `forward`."""
    moe: Any = sys.modules[f"{_INTEGRATIONS}.moe"]
    function = _registered(moe.ALL_EXPERTS_FUNCTIONS, name or "eager", watch)
    if name in (None, "eager") and function is None:
        return []
    if name not in _EXPERTS:
        raise _unknown("experts", str(name))
    label = f"the experts implementation {name!r}"
    found = [(function, name)]
    if name == "auto":
        found += [(getattr(moe, f"{each}_experts_forward"), each) for each in _EXPERTS[1:]]
    return [
        provenance.of_function(each, moe.__name__, f"{own}_experts_forward", label, kind)
        for each, own in found
    ]
