"""Reads a decoder layer's modules, and declines where fusing would skip something they do."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS

from .._contracts.operands import SPECS, Kind
from .._errors import DeclinedError, Reason
from .._host import Watch
from . import compat, sharding
from .int8 import BiasedRMSNorm, Int8Linear
from .plan import Named

_PLAIN_TENSORS = (nn.Parameter, Tensor, nn.Buffer)  # Dynamo takes a buffer for the last


def only_moves_inputs(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` is what a `device_map` puts on a module whose weights are resident."""
    state = module.__dict__
    hook, wrapped = state.get("_hf_hook"), state.get("_old_forward")
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and not state["_hf_hook"].offload
        and getattr(forward, "__wrapped__", None) is wrapped
        and getattr(wrapped, "__func__", None) is type(module).forward
    )


def _interference(module: Any, kinds: tuple[type, ...], style: str | None) -> str | None:
    """What would go unnoticed if the module were not called."""
    if type(module) not in kinds:
        return f"is a {type(module).__module__}.{type(module).__name__}"
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    if not all(compat.is_capturing_hook(hook) or sharding.is_for_training(hook) for hook in hooks):
        return "has a hook"
    if "forward" not in module.__dict__ or only_moves_inputs(module, module.forward):
        return None
    if (found := sharding.style_of(module)) is not None:
        return None if found == style else f"is split over ranks as {found}"
    return "is offloaded" if hasattr(module, "_hf_hook") else "has its own forward"


class Reading:
    """Of one layer. `classes` are its model's, by what follows the family's name in theirs."""

    def __init__(self, classes: dict[str, type], dtype: torch.dtype, watch: Watch | None) -> None:
        self.classes, self.dtype, self.watch = classes, dtype, watch
        self.device: torch.device | None = None
        self.split = sharding.Split()

    def _get(self, owner: dict[str, Any], key: str) -> Any:
        return owner.get(key) if self.watch is None else self.watch.entry(owner, key)

    def value(self, owner: Any, name: str) -> Any:
        """An attribute that is neither a tensor nor a module."""
        return self._get(owner.__dict__, name)

    def peek(self, owner: Any, name: str) -> Any:
        """A child of any kind, or None."""
        return self._get(owner._modules, name)

    def child(self, owner: Any, name: str, *kinds: type | str, style: str | None = None) -> Any:
        """`style` is how transformers may have split it over ranks."""
        module = self.peek(owner, name)
        if self.watch is not None and module is not None:
            self.watch.module(module)
        known = tuple(self.classes[kind] if isinstance(kind, str) else kind for kind in kinds)
        if (why := _interference(module, known, style)) is not None:
            raise DeclinedError(Reason.MODULE, f"{name} {why}")
        return module

    def tensor(self, module: Any, name: str) -> Tensor | None:
        """A parameter or buffer; this rank's part, if it is split."""
        tensor = self._get(module._buffers if name in module._buffers else module._parameters, name)
        if tensor is None:
            return None
        if sharding.is_split(tensor):
            tensor = self.split.local(tensor)
        if type(tensor) not in _PLAIN_TENSORS:
            raise DeclinedError(Reason.MODULE, f"a weight is a {type(tensor).__name__}")
        self.device = self.device or tensor.device
        if tensor.device != self.device or tensor.is_meta:
            raise DeclinedError(Reason.DTYPE, f"a layer has a weight on {tensor.device}")
        return tensor

    def tensors(self, module: Any, **names: str) -> Named:
        """The ops' arguments, each from the module's tensor of the name given."""
        found = {argument: self.tensor(module, name) for argument, name in names.items()}
        named = {argument: tensor for argument, tensor in found.items() if tensor is not None}
        for argument, tensor in named.items():
            if argument not in SPECS:
                raise DeclinedError(Reason.PATTERN, f"no op takes a {argument}")
            kind = SPECS[argument].kind
            fits = tensor.dtype == (torch.int8 if f"{argument}_scale" in named else self.dtype)
            if not fits and (tensor.dtype != torch.float32 or kind is Kind.MODEL):
                raise DeclinedError(Reason.DTYPE, f"a weight is {tensor.dtype}, not {self.dtype}")
        return named

    def linear(self, owner: Any, name: str, argument: str, style: str | None = None) -> Named:
        module = self.child(owner, name, nn.Linear, Int8Linear, style=style)
        if style in sharding.SHARDING_STYLES:
            self.split.expect(name, sharding.style_of(module) is not None)
        parts = {f"{argument}_{part}": part for part in ("weight", "weight_scale", "bias")}
        return self.tensors(module, **parts)

    def norm(self, owner: Any, name: str, argument: str, eps: str = "eps") -> Named:
        """With its eps as the argument `eps`."""
        module = self.child(owner, name, "RMSNorm", BiasedRMSNorm)
        named = self.tensors(module, **{argument: "weight", f"{argument}_bias": "bias"})
        return {**named, eps: self.value(module, "variance_epsilon")}

    def silu(self, owner: Any) -> None:
        self.child(owner, "act_fn", ACT2CLS["silu"])  # type: ignore[arg-type]

    def attention(self, layer: Any) -> Any:
        module = self.child(layer, "self_attn", "Attention")
        if self.value(module, "training") and self.value(module, "attention_dropout"):
            raise DeclinedError(Reason.MODULE, "attention has dropout in training mode")
        return module


def joined(*parts: Named) -> Named:
    """One op's arguments. Parts may name the same scalar, such as eps, if they agree."""
    named: Named = {}
    for part in parts:
        for name, value in part.items():
            if name in named and named[name] != value:
                raise DeclinedError(Reason.PATTERN, f"a layer's modules differ in {name}")
            named[name] = value
    return named
