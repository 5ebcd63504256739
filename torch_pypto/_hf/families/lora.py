"""Reads the layer that PEFT puts around a projection. PEFT is never imported."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..._ops.weights import Adapter
from ..._runtime.errors import DeclinedError, Reason
from .. import parallel
from ..quantization.wrappers import is_from_peft, is_lora

if TYPE_CHECKING:
    from .reading import Reading

_WAY_OUT = "merge_and_unload() gives a model that fuses"
# What its code reads only to merge, or for a variant. A cast of the input changes no value.
_UNUSED = "lora_bias use_dora fan_in_fan_out cast_input_dtype_enabled"


def _declined(name: str, why: str) -> DeclinedError:
    return DeclinedError(Reason.MODULE, f"{name} has {why}")


def check_not_wrapped(module: Any, name: str) -> None:
    """Of a module that is not what its owner's code was written for."""
    if is_from_peft(module):
        kind = type(module).__name__
        raise _declined(name, f"PEFT's {kind}, and only LoRA on a linear layer fuses: {_WAY_OUT}")


def _table(r: "Reading", layer: Any, name: str) -> Any:
    """A dictionary or a list, which PEFT changes in place."""
    found = r.get(layer, name)
    found = found._modules if type(found) is nn.ModuleDict else found
    r.watch.contents(found)
    return found


def _matrix(r: "Reading", module: Any, name: str) -> Tensor:
    weight = r.weight(r.known(module, name, nn.Linear))
    if weight.bias is not None:
        raise _declined(name, f"a bias, which the ops' adapters lack: {_WAY_OUT}")
    if weight.values.stride(-1) != 1:
        raise _declined(name, "a weight that is not contiguous")
    return weight.values


def _check_no_dropout(r: "Reading", module: Any, name: str) -> None:
    r.known(module, f"{name}.lora_dropout", nn.Identity, nn.Dropout)
    if type(module) is nn.Dropout:
        if r.value(module, "p") and r.value(module, "training"):
            raise _declined(name, "an adapter with dropout in training mode: call eval()")
        r.ignore(module, "training", "inplace")


def _applied(r: "Reading", layer: Any) -> list[str]:
    """The names of the adapters that its `forward` adds."""
    if (is_disabled := r.value(layer, "_disable_adapters")) and layer.merged:
        layer.unmerge()  # as its `forward` would, which is not going to run
    is_merged, own = bool(_table(r, layer, "merged_adapters")), _table(r, layer, "lora_A")
    active = r.get(layer, "_active_adapter")
    active = [active] if isinstance(active, str) else active
    if active is layer._active_adapter and not isinstance(active, tuple):
        r.watch.contents(active)
    return [] if is_disabled or is_merged else [each for each in active if each in own]


def _adapter(r: "Reading", layer: Any, name: str, key: str) -> Adapter:
    if (variant := _table(r, layer, "lora_variant").get(key)) is not None:
        kind = type(variant).__name__.removesuffix("LinearVariant")
        raise _declined(name, f"a {kind} adapter, and only plain LoRA fuses: {_WAY_OUT}")
    if parallel.style_of(layer.base_layer) is not None:
        raise _declined(name, "an adapter and is split over ranks: merge it before splitting")
    _check_no_dropout(r, _table(r, layer, "lora_dropout")[key], name)
    a, b = (_matrix(r, _table(r, layer, x)[key], f"{name}.{x}") for x in ("lora_A", "lora_B"))
    if not isinstance(scale := _table(r, layer, "scaling")[key], int | float):
        raise _declined(name, f"an adapter whose scaling is a {type(scale).__name__}")
    return Adapter(a, b, float(scale))


def unwrap(r: "Reading", module: Any, name: str) -> tuple[Any, Adapter | None]:
    """The projection itself, and the adapter that is applied to it now."""
    if not is_lora(module):
        return module, None
    r.watch.module(module)
    if any(
        "adapter_names" in getattr(x, "keywords", ()) for x in module._forward_pre_hooks.values()
    ):
        raise _declined(name, "an adapter for each sequence: use set_adapter, not adapter_names")
    r.known(module, name, type(module))
    applied = _applied(r, module)
    if len(applied) > 1:
        raise _declined(
            name, f"{len(applied)} active adapters: join them with add_weighted_adapter"
        )
    adapter = _adapter(r, module, name, applied[0]) if applied else None
    r.ignore(module, "lora_B", "lora_dropout", "lora_variant", "scaling", *_UNUSED.split())
    return r.get(module, "base_layer"), adapter
