"""Reads a layer with grouped-query attention: Llama, Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from ..._ops.families import gqa
from ..cache.layout import CacheSpec
from ..parallel import COLUMNS, ROWS
from . import blocks
from .layer import Layer
from .reading import Reading, joined

_FRONT = [(gqa.QKV_ROPE_CACHE, "query"), (gqa.PAGED_ATTENTION, "attended")]


def read(r: Reading, layer: Any) -> Layer:
    attention = r.attention(layer)
    norms = [name for name in ("q_norm", "k_norm") if r.reads(attention, name)]
    named = joined(
        r.norm(layer, "input_layernorm", "attn_norm"),
        *[r.linear(attention, f"{name}_proj", name, COLUMNS) for name in "qkv"],
        r.linear(attention, "o_proj", "o", ROWS),
        *[r.norm(attention, name, name, "qk_eps") for name in norms],
        {"scale": r.value(attention, "scaling")},
    )
    stages = blocks.stages(r, layer, blocks.Attention(named, _FRONT, gqa.ATTENTION_BLOCK))
    head_dim, kv_width = r.value(attention, "head_dim"), len(named["k_weight"])
    r.expect(attention, num_key_value_groups=len(named["q_weight"]) // kv_width)
    specs = [
        CacheSpec(name, kv_width // head_dim, head_dim) for name in ("key_cache", "value_cache")
    ]
    window = r.reads(attention, "sliding_window") and r.value(attention, "sliding_window")
    return Layer(
        r.value(attention, "layer_idx"),
        stages,
        blocks.layout(r, specs),
        tuple(named["attn_norm"].shape),
        head_dim,
        r.implementation,
        own_window=window or 0,
    )
