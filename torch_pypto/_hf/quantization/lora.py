"""PEFT's LoRA layer, without what would write floats into a quantised weight."""

from typing import Any

from peft.tuners.lora.layer import Linear

# DoRA asks the base layer for its values. Another variant might read or change its codes.
_VARIANTS = ("DoraLinearVariant",)


class LoraOnQuantizedLinear(Linear):
    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        weight = self.get_base_layer().get_parameter("weight")
        codes = weight.data
        super().update_layer(adapter_name, *args, **kwargs)
        was_replaced, weight.data = weight.data_ptr() != codes.data_ptr(), codes
        variant = self.lora_variant.get(adapter_name)
        if was_replaced or (variant is not None and type(variant).__name__ not in _VARIANTS):
            self.delete_adapter(adapter_name)
            raise ValueError(
                f"the adapter {adapter_name!r} needs float weights: quantised ones take plain LoRA "
                "and DoRA, with an init_lora_weights that leaves them as they are"
            )

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "an adapter cannot be merged into quantised weights, whose rounding would lose it: "
            "leave it unmerged, which fuses, or merge it into the float model and quantise that"
        )
