"""The methods that `patch` puts on a model for `generate`."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from .. import compat, provenance
from ..architecture import decoder_of, path_to_decoder
from ..cache import PagedCache
from . import host_copies, passes, refusals
from .decoder import DecoderForward
from .overrides import Override

_EXTEND = "_update_model_kwargs_for_generation"


def _is_own(model: Any, method: str) -> bool:
    """Whether the model's method is transformers' own."""
    found = vars(model).get(method)
    found = found.displaced if isinstance(found, Override) else found
    is_inherited = found is None or found == getattr(type(model), method).__get__(model)
    return is_inherited and provenance.of_class(type(model), method).replaced is None


def _keeps_its_mask(model: Any) -> bool:
    """Whether only transformers' code handles the mask on its way from `generate` to the layers."""
    *outer, _ = path = path_to_decoder(model)
    home = type(model.base_model).forward.__module__
    return (
        not any(module._forward_pre_hooks_with_kwargs for module in path)
        and all(type(module).forward.__module__ == home for module in outer)
        and all(_is_own(model, name) for name in ("prepare_inputs_for_generation", _EXTEND))
    )


class PrepareCache(Override):
    """Gives `generate` a PagedCache in place of its default one, if its steps can use pages."""

    method = "_prepare_cache_for_generation"

    def __call__(
        self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_default = (
            compat.given_cache(model_kwargs) is None
            and generation_config.cache_implementation is None
        )
        result = self.plain(generation_config, model_kwargs, *args, **kwargs)
        decoder, made = decoder_of(self.module()), model_kwargs.get(compat.CACHE)
        forward, mask = decoder.__dict__.get("forward"), model_kwargs.get("attention_mask")
        if not is_default or type(made) is not DynamicCache or type(forward) is not DecoderForward:
            return result
        cache, like = PagedCache(), forward.like()
        asked = model_kwargs | {"output_attentions": generation_config.output_attentions}
        found = forward.current(cache, like.dtype)
        if (
            not refusals.of_context(like)
            and not refusals.of_arguments(decoder.config, asked, found.words)
            and passes.suits_pages(found, made, mask)
            # Other code might show the padding, which pages do not hold.
            and (mask is None or _keeps_its_mask(self.module()) or mask.all())
        ):
            if getattr(generation_config, "is_assistant", False):
                cache.activate_past_recording(generation_config.num_assistant_tokens or 0)
            model_kwargs[compat.CACHE] = cache
        return result


class ExtendInputs(Override):
    """As `generate` extends its mask on a device, this does the same to a copy on the host.

    So the next step knows its mask without waiting for the device.
    """

    method = _EXTEND

    def __call__(
        self, outputs: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        given = {name: model_kwargs.get(name) for name in ("attention_mask", "cache_position")}
        followed = {name: x for name, x in given.items() if isinstance(x, Tensor) and not x.is_cpu}
        if not (
            followed
            and isinstance(compat.given_cache(model_kwargs), PagedCache)
            and _is_own(self.module(), self.method)
        ):
            return self.plain(outputs, model_kwargs, *args, **kwargs)
        copies = model_kwargs | {name: host_copies.of(x) for name, x in followed.items()}
        copies.pop("position_ids", None)  # which would be extended on the device again
        copies = self.plain(outputs, copies, *args, **kwargs)
        with torch.inference_mode(False):  # only then does a tensor count its changes
            extended = self.plain(outputs, model_kwargs, *args, **kwargs)
        for name, before in followed.items():
            if extended[name] is not before:
                host_copies.remember(extended[name], copies[name])
        return extended
