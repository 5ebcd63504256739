"""Qwen3-MoE: grouped-query attention, before the mixture that `feed_forward` reads."""

from . import gqa
from .blocks import Decoder

DECODERS = [Decoder("Qwen3MoeModel", "qwen3_moe", gqa.read)]
