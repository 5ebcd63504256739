"""Grouped-query attention, before the mixture that `feed_forward` reads."""

from functools import partial

from . import gqa
from .blocks import Decoder

DECODERS = [
    Decoder("Qwen2MoeModel", "qwen2_moe", gqa.read),
    Decoder("Qwen3MoeModel", "qwen3_moe", gqa.read),
    Decoder("Qwen3VLMoeTextModel", "qwen3_vl_moe_text", gqa.read),
    Decoder("Glm4MoeModel", "glm4_moe", partial(gqa.read, is_partial=True)),
]
