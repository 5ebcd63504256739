"""Reads a layer's modules, and declines unless all that their code does and reads is known."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._host import Watch
from ..._ops.checks import MODEL_DTYPES
from ..._ops.operands import SPECS, Kind, Operands
from ..._ops.weights import FLOAT, FORMATS, Weight
from ..._runtime.errors import DeclinedError, Reason
from .. import compat, parallel, provenance
from ..provenance import Code
from ..quantization.modules import BiasedRMSNorm, QuantizedLinear, QuantizedModule
from . import implementations, lora

_MISSING = object()
OFFLOADED = "is offloaded: give it a device in device_map, or quantise the model to fit"


class Norm(NamedTuple):
    gain: Tensor
    eps: float
    bias: Tensor | None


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


def has_hook(module: nn.Module) -> bool:
    """Other than those by which transformers records outputs or sums gradients."""
    if not module._forward_pre_hooks and not module._forward_hooks:
        return False
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return not all(compat.is_capturing_hook(x) or parallel.is_for_training(x) for x in hooks)


def _interference(module: Any, style: str | None) -> str | None:
    """What would go unnoticed if the module were not called."""
    if has_hook(module):
        return "has a hook, which a fused layer would not call: remove it, or hook the whole layer"
    if provenance.has_own_forward(module) or only_moves_inputs(module, module.forward):
        return None
    if (found := parallel.style_of(module)) is not None:
        return None if found == style else f"is split over ranks as {found}"
    return OFFLOADED if hasattr(module, "_hf_hook") else "has its own forward"


class Reading:
    """Of a part of a model whose decoder is a `kind`.

    Each module's code says which attributes it reads. `finish` declines if one was not asked for.
    """

    def __init__(self, kind: type, dtype: torch.dtype, rope: Any = None) -> None:
        self._home = kind.__module__
        self._prefix = kind.__name__.removesuffix("Model").removesuffix("Text")
        self.dtype, self.rope = dtype, rope  # the decoder's module for RoPE's tables
        self.device: torch.device | None = None
        self.implementation = ""  # of attention
        self.zero_centered = False  # the family's RMSNorm multiplies by 1 + weight
        self.split, self.watch = parallel.Split(), Watch()
        self.codes: set[Code] = set()
        self._read: dict[nn.Module, set[str]] = {}
        self._unread: dict[nn.Module, set[str]] = {}

    def is_a(self, module: Any, *kinds: type | str) -> bool:
        """A string is what follows the family's name in that of one of its classes."""
        found = type(module)
        is_own = found.__module__ == self._home
        name = found.__name__.removeprefix(self._prefix).removeprefix("Text")
        return found in kinds or (is_own and name in kinds)

    def depend_on(self, code: Code, module: nn.Module | None = None) -> None:
        """Code that fusing skips, and the module that it runs on."""
        self.codes.add(code)
        code.check()
        if module is not None:
            self._read[module] = code.attributes.union(self._read.get(module, ()))
            self._unread[module] = code.attributes.union(self._unread.get(module, ()))
            for name in code.methods.intersection(module.__dict__) - {"forward"}:
                raise DeclinedError(Reason.MODULE, f"a {type(module).__name__} has its own {name}")

    def enter(self, module: nn.Module) -> None:
        self.watch.module(module)
        self.depend_on(provenance.of_class(type(module), "forward"), module)

    def reads(self, module: nn.Module, name: str) -> bool:
        """Whether the module's code reads that attribute."""
        return name in self._read[module]

    def ignore(self, module: nn.Module, *names: str) -> None:
        """Attributes that have no effect here, or that would make the code fail if wrong."""
        self._unread[module].difference_update(names)

    def finish(self) -> None:
        for module, names in self._unread.items():
            if names:
                detail = (
                    f"{type(module).__name__} reads {min(names)}, which the ops know nothing of"
                )
                raise DeclinedError(Reason.PATTERN, detail)

    def get(self, module: nn.Module, name: str) -> Any:
        """What the module's code gets for that attribute."""
        self._unread[module].discard(name)
        if (found := getattr(module, name, _MISSING)) is _MISSING:
            raise DeclinedError(Reason.MODULE, f"a {type(module).__name__} has no {name}")
        return found

    def value(self, module: nn.Module, name: str) -> Any:
        """A number, a string or None. With "config.x", that of the module's config."""
        if name.startswith("config."):
            self._unread[module].discard(name)
            config = self.get(module, "config")
            self.watch.contents(vars(config))
            self.watch.contents(type(config))
            found = getattr(config, name.removeprefix("config."), _MISSING)
        else:
            found = self.get(module, name)
        if found is not None and not isinstance(found, int | float | str):
            what = "missing" if found is _MISSING else f"a {type(found).__name__}"
            raise DeclinedError(Reason.MODULE, f"{name} of a {type(module).__name__} is {what}")
        return found

    def expect(self, module: nn.Module, **values: object) -> None:
        """What the ops assume, or take from the shapes of the weights."""
        for name, wanted in values.items():
            if (found := self.value(module, name)) != wanted:
                detail = f"{name} of a {type(module).__name__} is {found}, and not {wanted}"
                raise DeclinedError(Reason.PATTERN, detail)

    def child(self, owner: Any, name: str, *kinds: type | str, style: str | None = None) -> Any:
        """`style` is how transformers may have split it over ranks."""
        return self.known(self.get(owner, name), name, *kinds, style=style)

    def known(self, module: Any, name: str, *kinds: type | str, style: str | None = None) -> Any:
        if not self.is_a(module, *kinds):
            lora.check_not_wrapped(module, name)
            kind = f"{type(module).__module__}.{type(module).__name__}"
            names = (x.__name__ if isinstance(x, type) else f"this model's own {x}" for x in kinds)
            known = " or ".join(dict.fromkeys(names))
            raise DeclinedError(Reason.MODULE, f"{name} is a {kind}, and only {known} fuses")
        self.enter(module)
        if (why := _interference(module, style)) is not None:
            raise DeclinedError(Reason.MODULE, f"{name} {why}")
        return module

    def tensor(self, module: Any, name: str) -> Tensor | None:
        """A parameter or buffer, or this rank's part of it. None if the code does not read it."""
        if name not in self._read[module] or (tensor := self.get(module, name)) is None:
            return None
        self.watch.type(tensor)
        if parallel.is_split(tensor):
            tensor = self.split.local(tensor)
        if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout is not torch.strided:
            raise DeclinedError(
                Reason.MODULE,
                f"a weight is a {type(tensor).__name__}, and the ops take plain tensors: "
                "to quantise, use torch_pypto.quantize",
            )
        self.device = self.device or tensor.device
        if tensor.device != self.device or tensor.is_meta:
            raise DeclinedError(
                Reason.DTYPE,
                f"a layer has a weight on {tensor.device}: load all of a layer onto one device",
            )
        if tensor.is_neg():
            raise DeclinedError(
                Reason.MODULE, "a weight is a negated view: call resolve_neg() on it"
            )
        if tensor.is_contiguous():
            end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
            if tensor.untyped_storage().nbytes() < end:
                raise ValueError(
                    f"the storage of a {type(module).__name__}'s {name} has been freed"
                )
        return tensor

    def required(self, module: Any, name: str) -> Tensor:
        if (tensor := self.tensor(module, name)) is None:
            raise DeclinedError(Reason.MODULE, f"the {name} of a {type(module).__name__} is None")
        return tensor

    def weight(self, module: Any, name: str = "weight") -> Weight:
        values = self.required(module, name)
        form = (
            FORMATS[self.value(module, f"{name}_format")]
            if isinstance(module, QuantizedModule)
            else FLOAT
        )
        if values.dtype not in ((form.dtype,) if form.dtype else MODEL_DTYPES):
            raise DeclinedError(Reason.DTYPE, f"a {type(module).__name__} holds {values.dtype}")
        parts = f"{name}_scale", "bias", f"{name}_order"
        scale, bias, order = (self.tensor(module, part) for part in parts)
        return Weight(form, values, scale, bias, order)

    def check_dtypes(self, call: Operands) -> None:
        """A cast of a weight at every step would cost more than fusing saves."""
        for name, tensor in call.tensors().items():
            is_float = tensor.is_floating_point() or not name.endswith("_weight")
            dtypes = self.dtype, *[torch.float32] * (SPECS[name].kind is not Kind.MODEL)
            if is_float and SPECS[name].kind is not Kind.OF_FORMAT and tensor.dtype not in dtypes:
                raise DeclinedError(
                    Reason.DTYPE,
                    f"a weight is {tensor.dtype}, not {self.dtype}: give the model one dtype",
                )

    def linear(self, owner: Any, name: str, style: str | None = None) -> Weight:
        module, adapter = lora.unwrap(self, self.get(owner, name), name)
        module = self.known(module, name, nn.Linear, QuantizedLinear, style=style)
        if style in parallel.SHARDING_STYLES:
            self.split.expect(name, parallel.style_of(module) is not None)
        return self.weight(module)._replace(adapter=adapter)

    def norm(self, owner: Any, name: str, takes_bias: bool = False) -> Norm:
        takes_bias &= not self.zero_centered
        module = self.child(owner, name, "RMSNorm", *[BiasedRMSNorm] * takes_bias)
        eps = self.value(module, "eps" if self.zero_centered else "variance_epsilon")
        return Norm(self.required(module, "weight"), eps, self.tensor(module, "bias"))

    def activation(self, owner: Any, name: str, known: Sequence[type]) -> type:
        module = self.child(owner, name, *known)
        self.ignore(module, "inplace")
        return type(module)

    def attention(self, layer: Any) -> Any:
        module = self.child(layer, "self_attn", "Attention")
        if self.value(module, "attention_dropout") and self.value(module, "training"):
            raise DeclinedError(
                Reason.MODULE, "attention has dropout in training mode: call model.eval()"
            )
        self.ignore(module, "training")
        self.expect(module, is_causal=True)
        self.implementation = self.value(module, "config._attn_implementation")
        for code in implementations.attention(self.implementation, self.watch):
            self.depend_on(code)
        self.check_kernel_functions(module)
        return module

    def check_kernel_functions(self, module: nn.Module) -> None:
        """With the `kernels` package, each instance has stand-ins for functions such as RoPE's."""
        self.watch.contents(stand_ins := module.__dict__.get("_kernel_funcs", {}))
        for name, stand_in in stand_ins.items():
            self.watch.module(stand_in)
            if provenance.kernel_function(stand_in) is None:
                raise DeclinedError(
                    Reason.MODULE,
                    f"{name} was replaced by a kernel from the Hub: load without use_kernels",
                )


def joined(*parts: Operands) -> Operands:
    """One op's arguments. Parts may name the same scalar, such as eps, if they agree."""
    call = Operands()
    for part in parts:
        for name in vars(call).keys() & vars(part).keys():
            if getattr(call, name) != getattr(part, name):
                raise DeclinedError(Reason.PATTERN, f"a layer's modules differ in {name}")
        call |= part
    return call
