"""Keeps PEFT from taking a quantised module's codes for floats.

It chooses its layers by `isinstance`, and offers a library no way to bring its own. So each of its
layers is looked at as it takes a quantised module in.
"""

from typing import Any

from torch import nn

_LORA = "peft.tuners.lora.layer.Linear", f"{__package__}.lora.LoraOnQuantizedLinear"


def is_from_peft(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def is_lora(module: Any) -> bool:
    """Whether it is PEFT's LoRA layer for an `nn.Linear`. Asking does not import PEFT."""
    return f"{type(module).__module__}.{type(module).__name__}" in _LORA


def guard(wrapper: nn.Module, quantized: nn.Module) -> None:
    """`quantized` is about to be the wrapper's `base_layer`."""
    if is_lora(wrapper):
        from .lora import LoraOnQuantizedLinear

        wrapper.__class__ = LoraOnQuantizedLinear
    elif is_from_peft(wrapper):
        raise ValueError(
            f"PEFT's {type(wrapper).__name__} cannot adapt a {type(quantized).__name__}: quantised "
            "weights take LoRA on linear layers, so name only those in target_modules"
        )
