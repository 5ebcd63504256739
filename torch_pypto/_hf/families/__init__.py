"""The decoders that `patch` knows. Each module here reads one kind of block into op arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from . import deepseek_v4, gqa, mla
from .layer import Layer
from .reading import Reading


class Family(NamedTuple):
    """`counts_key` is set where the decoder's masks count tokens, and it keeps more than keys."""

    read: Callable[[Reading, Any], Layer]
    counts_key: str | None = None


FAMILIES = {
    "LlamaModel": Family(gqa.read),
    "Qwen2Model": Family(gqa.read),
    "Qwen3Model": Family(gqa.read),
    "Qwen3MoeModel": Family(gqa.read),
    "DeepseekV3Model": Family(mla.read),
    "DeepseekV32Model": Family(mla.read, "indexed_attention"),
    "DeepseekV4Model": Family(deepseek_v4.read, "compression"),
}


def is_known_decoder(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__ in FAMILIES and kind.__module__.startswith("transformers.models.")
