"""`patch` and `unpatch`."""

from typing import Any, TypeVar

from torch import nn
from transformers import GenerationMixin

from .. import _replay
from .._errors import Reason, Refusal
from .._executors.choice import check_name
from .decoder import DecoderForward, PrepareCache
from .families import FAMILIES, is_known_decoder
from .int8 import Int8Linear, check_no_codes_as_floats
from .overrides import HeadForward, HyperHeadForward, LayerForward, Override
from .settings import Settings
from .sharding import check_divides

Model = TypeVar("Model", bound=nn.Module)


def _overrides(module: nn.Module) -> list[tuple[str, Override]]:
    return [(name, value) for name, value in vars(module).items() if isinstance(value, Override)]


def is_patched(model: nn.Module) -> bool:
    return any(map(_overrides, model.modules()))


def _install(kind: type[Override], module: nn.Module, settings: Settings) -> None:
    vars(module)[kind.method] = kind(module, settings, vars(module).get(kind.method))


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
    settings = Settings(executor, strict, _replay.is_asked_by(mode))
    check_no_codes_as_floats(model)
    if any(hasattr(module, "quantization_scheme") for module in model.modules()):
        detail = "compressed-tensors runs this model: load W8A8 with torch_pypto.from_pretrained"
        settings.refuse([Refusal(Reason.MODULE, detail)])
        return model
    decoders = list(filter(is_known_decoder, model.modules()))
    if not decoders:
        known = ", ".join(FAMILIES)
        settings.refuse([Refusal(Reason.MODULE, f"{type(model).__name__} holds none of {known}")])
    for decoder in decoders:
        if split := getattr(decoder.config, "distributed_config", None):
            check_divides(decoder.config, split)
    unpatch(model)
    for decoder in decoders:
        if (streams_head := getattr(decoder, "hc_head", None)) is not None:
            _install(HyperHeadForward, streams_head, settings)
        _install(DecoderForward, decoder, settings)
        for layer in decoder.get_submodule("layers").children():
            _install(LayerForward, layer, settings)
    for module in model.modules():
        if isinstance(module, GenerationMixin) and any(
            child in decoders for child in module.children()
        ):
            _install(PrepareCache, module, settings)
            head: Any = getattr(module, "lm_head", None)
            if type(head) in (nn.Linear, Int8Linear):
                _install(HeadForward, head, settings)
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
