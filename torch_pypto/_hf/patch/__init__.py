"""`patch` and `unpatch`."""

from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin

from ..._runtime import replay
from ..._runtime.choice import check_name
from ..._runtime.errors import Reason, Refusal
from ..architecture import decoder_of
from ..families import DECODERS, is_known_decoder
from ..parallel import check_divides
from ..quantization.modules import QuantizedLinear, check_no_codes_as_floats
from ..quantization.wrappers import is_lora
from .decoder import DecoderForward
from .drafts import MakeCandidates
from .generation import ExtendInputs, PrepareCache
from .model import ModelForward
from .overrides import HeadForward, HyperHeadForward, LayerForward, Override
from .sampling import MakeProcessors
from .settings import Settings

Model = TypeVar("Model", bound=nn.Module)


def _overrides(module: nn.Module) -> list[tuple[str, Override]]:
    return [(name, value) for name, value in vars(module).items() if isinstance(value, Override)]


def is_patched(model: nn.Module) -> bool:
    return any(map(_overrides, model.modules()))


def _install(override: type[Override], module: nn.Module, settings: Settings, kind: type) -> None:
    displaced = vars(module).get(override.method)
    if displaced == getattr(type(module), override.method).__get__(module):
        displaced = None  # undoing a wrapper often leaves the class's own on the instance
    vars(module)[override.method] = override(module, settings, kind, displaced)


def _generates_with(model: Any, decoder: nn.Module) -> bool:
    return hasattr(model, "base_model") and decoder_of(model) is decoder


def patch(
    model: Model, executor: str = "auto", strict: bool = False, mode: str | None = None
) -> Model:
    """Makes this model's decoder layers run as fused ops, in place, and returns it.

    The weights stay where they are. Patching again changes the settings. `mode` is as in
    `torch.compile`: with "reduce-overhead", decode steps on a device are replayed from a graph.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module and was given a {type(model).__name__}")
    check_name(executor)
    settings = Settings(executor, strict, replay.is_asked_by(mode))
    check_no_codes_as_floats(model)
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        detail = "compressed-tensors runs this model: load it with torch_pypto.from_pretrained"
        settings.refuse([Refusal(Reason.MODULE, detail)])
        return model
    decoders = list(filter(is_known_decoder, model.modules()))
    if not decoders:
        known = ", ".join(DECODERS)
        detail = f"{type(model).__name__} holds none of {known}, the decoders that patch knows"
        settings.refuse([Refusal(Reason.MODULE, f"{detail}: try model.compile(backend='pypto')")])
    for decoder in decoders:
        if split := getattr(decoder.config, "distributed_config", None):
            check_divides(decoder.config, split)
    unpatch(model)
    for decoder in decoders:
        kind = getattr(decoder, "_float_class", type(decoder))  # which can be pickled
        if (streams_head := getattr(decoder, "hc_head", None)) is not None:
            _install(HyperHeadForward, streams_head, settings, kind)
        _install(DecoderForward, decoder, settings, kind)
        for layer in decoder.get_submodule("layers").children():
            _install(LayerForward, layer, settings, kind)
        for module in model.modules():
            if isinstance(module, GenerationMixin) and _generates_with(module, decoder):
                for override in (PrepareCache, ExtendInputs, MakeProcessors, MakeCandidates):
                    _install(override, module, settings, kind)
                if settings.replays:
                    _install(ModelForward, module, settings, kind)
                head: Any = getattr(module, "lm_head", None)
                head = head.base_layer if is_lora(head) else head
                if type(head) in (nn.Linear, QuantizedLinear):
                    _install(HeadForward, head, settings, kind)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model."""
    for module in model.modules():
        # accelerate keeps the method that it wraps under another name, hence the search by value.
        for name, override in _overrides(module):
            if override.displaced is not None:
                vars(module)[name] = override.displaced
            elif name == override.method:
                del vars(module)[name]
            else:
                vars(module)[name] = getattr(type(module), override.method).__get__(module)
    return model
