"""What keeps a call from fusing, whatever the model is made of."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from transformers import Cache
from transformers.cache_utils import DynamicSlidingWindowLayer

from ..._ops.checks import MODEL_DTYPES
from ..._runtime.errors import Reason, Refusal
from .. import compat
from ..cache import PagedCache, recurrent
from ..families.implementations import MASKED, UNPAGED_LAYERS
from ..families.layer import Layer

_GLOBAL_HOOKS = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)
_UNDERSTOOD = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "position_embeddings"),
    *("use_cache", "cache_position", "is_causal", "return_dict", compat.CACHE, compat.OLD_CACHE),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
    *("visual_pos_masks", "deepstack_visual_embeds"),
}
CHANGED = Refusal(Reason.MODULE, "the model, its arguments or its cache changed within a step")
ONLY_PAGED = Refusal(
    Reason.CACHE,
    "this model's layers fuse only on a PagedCache: pass one, or leave the cache to generate",
)
_RECORDING = Refusal(
    Reason.CACHE, "a recurrent layer records its past only on a PagedCache, when all layers fuse"
)


def _has_mode() -> bool:
    """A mode may change or count any torch function. That of a default device does neither."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return not all(type(mode) is DeviceContext for mode in modes)


def _is_exported_without_dynamo() -> bool:
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def of_context(like: Tensor) -> Refusal | None:
    """`like` is the input, or has its dtype and device."""
    if _is_exported_without_dynamo():
        return Refusal(Reason.TRACE, "torch.export follows a patched model only with strict=True")
    if torch.is_grad_enabled():
        detail = "gradients are enabled: outside training, use torch.no_grad()"
        return Refusal(Reason.GRADIENT, detail)
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return Refusal(Reason.GRADIENT, "forward-mode derivatives or torch.func are in use")
    if like.is_meta:
        return Refusal(Reason.DTYPE, f"the model is {like.dtype} on meta: load its weights")
    if like.dtype not in MODEL_DTYPES:
        detail = f"the model is {like.dtype}: load it in bfloat16, float16 or float32"
        return Refusal(Reason.DTYPE, detail)
    if torch.is_autocast_enabled(like.device.type):
        return Refusal(Reason.DTYPE, "autocast is enabled: load the model in that dtype instead")
    if _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1]:
        return Refusal(
            Reason.MODULE, "a hook is registered for all modules: register it on the layers instead"
        )
    if not torch.compiler.is_compiling() and _has_mode():
        return Refusal(
            Reason.MODULE,
            "a tracer, a TorchFunctionMode or a dispatch mode is active: call the model outside it",
        )
    return None


def of_input(x: Tensor) -> Refusal | None:
    if type(x) not in (Tensor, nn.Parameter) and not _is_exported_without_dynamo():
        return Refusal(
            Reason.DTYPE, f"the input is a {type(x).__name__}, and the ops take a plain tensor"
        )
    return of_context(x)


def of_arguments(config: Any, kwargs: Mapping[str, Any], words: frozenset[str]) -> Refusal | None:
    """`words` has the keyword arguments that the skipped code might read."""
    if kwargs.get("output_attentions", getattr(config, "output_attentions", None)):
        return Refusal(
            Reason.ESCAPE, "output_attentions needs weights that the ops never form: leave it out"
        )
    if kwargs.get("output_router_logits", getattr(config, "output_router_logits", None)):
        return Refusal(
            Reason.ESCAPE, "output_router_logits needs what the ops do not return: set it to False"
        )
    # generate_batch's arguments describe its requests, and its own mask is causal already.
    if compat.is_batching_cache(compat.given_cache(kwargs)):
        return None
    if not kwargs.get("is_causal", True) or not getattr(config, "is_causal", True):
        return Refusal(Reason.MASK, "attention is not causal")
    for name, value in kwargs.items():
        if name not in _UNDERSTOOD and value is not None and (name in words or name == "debug_io"):
            return Refusal(
                Reason.PATTERN, f"the ops know nothing of the argument {name}: leave it out"
            )
    return None


def of_mask(mask: Any, layer: Layer, batch: int, count: int) -> Refusal | None:
    """Of one that the layer is given."""
    if layer.layout.states:
        if mask is None or (type(mask) is Tensor and mask.shape == (batch, count)):
            return None
        return Refusal(Reason.MASK, "a recurrent layer's mask is not [batch, tokens]")
    if mask is not None and (type(mask) is not Tensor or mask.dim() != 4):
        return Refusal(Reason.MASK, "a layer's attention mask is not a tensor of four dimensions")
    if mask is not None and mask.shape[1] != 1:
        return Refusal(Reason.MASK, "the attention mask differs between heads")
    return None


def of_state_methods(cache: Any) -> Refusal | None:
    for name in recurrent.METHODS:
        known = getattr(Cache, name), getattr(PagedCache, name)
        if getattr(type(cache), name, None) not in known or name in vars(cache):
            return Refusal(
                Reason.CACHE,
                f"a {type(cache).__name__} keeps states in its own way: use a PagedCache",
            )
    return None


def _of_states(cache: Any, layer: Layer) -> Refusal | None:
    if cache is None:
        return None
    if refusal := of_state_methods(cache):
        return refusal
    if isinstance(cache, PagedCache):
        return None if cache.undoable is None else _RECORDING
    held = compat.cache_layer(cache, layer.index)
    is_plain = type(held) is recurrent.LAYER and not any(x in vars(held) for x in recurrent.UPDATES)
    if not is_plain or cache.offloading:
        return Refusal(
            Reason.CACHE, "the cache has no plain layer for a recurrent state: use a PagedCache"
        )
    if held.record_past:
        return _RECORDING
    is_new = not held.is_conv_states_initialized[0] and not held.is_recurrent_states_initialized[0]
    if not is_new and not recurrent.fits(held, layer.layout):
        return Refusal(
            Reason.CACHE,
            "the cache's recurrent state has another shape or dtype than the model's: "
            "use a new cache",
        )
    return None


def of_cache(cache: Any, layer: Layer) -> Refusal | None:
    """For a layer that is not on a PagedCache's pages.

    `update` is given zeros, and an op then writes to what it returns. So it must return the very
    memory that it keeps, and do nothing else with it.
    """
    if layer.layout.needs_pages:
        return ONLY_PAGED
    if layer.layout.states:
        return _of_states(cache, layer)
    if compat.is_batching_cache(cache):
        if layer.layout.specs[0].heads and compat.batching_allocator(cache, layer.index):
            return None
        detail = (
            "generate_batch keeps this layer's cache in a form that the ops do not read: "
            "use generate"
        )
        return Refusal(Reason.CACHE, detail)
    if layer.implementation not in MASKED:
        return Refusal(
            Reason.MASK,
            f"{layer.implementation} attention fuses only on a PagedCache: use one, "
            "or sdpa attention",
        )
    if cache is None:
        return None
    update = getattr(type(cache), "update", None)
    if (update is not Cache.update and update is not PagedCache.update) or "update" in vars(cache):
        return Refusal(
            Reason.CACHE, f"a {type(cache).__name__} has its own update: use a plain PagedCache"
        )
    if isinstance(cache, PagedCache):
        return None
    held = compat.cache_layer(cache, layer.index)
    kind = cache.layer_class_to_replicate if held is None else type(held)
    if kind not in UNPAGED_LAYERS or cache.offloading:
        what = "an offloaded cache" if cache.offloading else f"a {getattr(kind, '__name__', kind)}"
        return Refusal(Reason.CACHE, f"{what} cannot be written in place: use a PagedCache")
    if held is not None and "update" in vars(held):
        return Refusal(
            Reason.CACHE, f"a {kind.__name__} has its own update: use a plain PagedCache"
        )
    if type(held) is DynamicSlidingWindowLayer and held.keys is not None and held.get_seq_length():
        kept, counted = held.keys.shape[2], compat.mask_sizes(held, 0)[0]
        if kept < counted or (kept > counted and not getattr(held, "record_past", False)):
            return Refusal(
                Reason.CACHE,
                "a sliding cache layer does not hold the keys it counts: use a PagedCache",
            )
    return None
