"""The decoders that `patch` knows. Each module here reads one kind of block into op arguments."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ..plan import Layer
from ..reading import Reading
from . import grouped, hyper, latent


class Family(NamedTuple):
    """`mask_key` is set where the decoder takes a dict of masks, and keeps more than keys."""

    read: Callable[[Reading, Any], Layer]
    mask_key: str | None = None


FAMILIES = {
    "LlamaModel": Family(grouped.read),
    "Qwen2Model": Family(grouped.read),
    "Qwen3Model": Family(grouped.read),
    "Qwen3MoeModel": Family(grouped.read),
    "DeepseekV3Model": Family(latent.read),
    "DeepseekV32Model": Family(latent.read, "indexed_attention"),
    "DeepseekV4Model": Family(hyper.read, "compression"),
}


def is_known_decoder(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ in FAMILIES and kind.__module__.startswith("transformers.models.")


def classes_of(one: type, suffix: str) -> dict[str, type]:
    """The classes of a model, by what follows its name in theirs, given the one with `suffix`."""
    prefix = one.__name__.removesuffix(suffix)
    members = vars(sys.modules[one.__module__]).items()
    return {name.removeprefix(prefix): kind for name, kind in members if name.startswith(prefix)}
