"""Each family's `PRESETS`, and its `from_config`, which give a `Shape` to be priced."""

from typing import Any

from ...._ops.families import modules_in
from ..workload import Shape

_MODULES = modules_in(__name__)
PRESETS: dict[str, Shape] = {k: v for each in _MODULES.values() for k, v in each.PRESETS.items()}


def shape_of(config: Any) -> Shape:
    """`config` is transformers'."""
    from ...._hf.families import FAMILY_OF_MODEL_TYPE as known

    config = config.get_text_config()
    if config.model_type not in known:
        raise ValueError(f"simulate takes {', '.join(known)}, and this is {config.model_type}")
    return _MODULES[known[config.model_type]].from_config(config)
