"""Reads a layer with grouped-query attention: Llama, Qwen2, Qwen3 and Qwen3-MoE."""

from typing import Any

from ..._contracts import dense
from ..plan import Layer, Store
from ..reading import Reading, joined
from ..sharding import COLUMNS, ROWS
from . import blocks

_FRONT = [(dense.QKV_ROPE_CACHE, "query"), (dense.PAGED_ATTENTION, "attended")]


def read(r: Reading, layer: Any) -> Layer:
    attention = r.attention(layer)
    norms = [name for name in ("q_norm", "k_norm") if r.peek(attention, name) is not None]
    named = joined(
        r.norm(layer, "input_layernorm", "attn_norm"),
        *[r.linear(attention, f"{name}_proj", name, COLUMNS) for name in "qkv"],
        r.linear(attention, "o_proj", "o", ROWS),
        *[r.norm(attention, name, name, "qk_eps") for name in norms],
        {"scale": r.value(attention, "scaling")},
    )
    stages = blocks.stages(r, layer, blocks.Attention(named, _FRONT, dense.ATTENTION_BLOCK))
    head_dim = r.value(attention, "head_dim")
    heads = len(named["k_weight"]) // head_dim
    stores = [Store("key_cache", heads, head_dim), Store("value_cache", heads, head_dim)]
    window = r.value(attention, "sliding_window") or 0
    return Layer(r.value(attention, "layer_idx"), stages, stores, r.device, window)
