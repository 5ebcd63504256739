"""The model families that can be priced."""

from typing import Any

from ..workload import Family, Shape
from . import deepseek_v4, gqa, mla, qwen_moe

_FAMILIES: tuple[Family, ...] = (gqa, qwen_moe, mla, deepseek_v4)
_BY_TYPE = {name: family for family in _FAMILIES for name in family.MODEL_TYPES}

PRESETS = {name: shape for family in _FAMILIES for name, shape in family.PRESETS.items()}


def shape_of(config: Any) -> Shape:
    """`config` is transformers'."""
    if config.model_type not in _BY_TYPE:
        raise ValueError(f"simulate takes {', '.join(_BY_TYPE)}, and this is {config.model_type}")
    return _BY_TYPE[config.model_type].from_config(config)
