"""Reads a layer with grouped-query attention: Llama, Mistral, Qwen2 and Qwen3."""

from functools import partial
from typing import Any

from ..._ops.families import gqa
from ..._ops.operands import Operands
from ..cache.layout import CacheSpec
from ..parallel import COLUMNS, ROWS
from . import blocks
from .layer import Layer
from .reading import Reading, joined

_FRONT = [(gqa.ATTENTION_FRONT, "attended")]
_BLOCK = partial(blocks.summed, gqa.ATTENTION_BLOCK)


def read(r: Reading, layer: Any, is_gated: bool = False, is_partial: bool = False) -> Layer:
    """If RoPE `is_partial`, it turns as much of a head as its tables are wide."""
    attention = r.attention(layer)
    call = blocks.input_norm(r, layer) | Operands(
        q=r.linear(attention, "q_proj", COLUMNS),
        k=r.linear(attention, "k_proj", COLUMNS),
        v=r.linear(attention, "v_proj", COLUMNS),
        o=r.linear(attention, "o_proj", ROWS),
        scale=r.value(attention, "scaling"),
    )
    if r.reads(attention, "use_qk_norm") and not r.value(attention, "use_qk_norm"):
        r.ignore(attention, "q_norm", "k_norm")
    elif r.reads(attention, "q_norm"):
        q, k = r.norm(attention, "q_norm"), r.norm(attention, "k_norm")
        call |= joined(Operands(q_norm=q.gain, qk_eps=q.eps), Operands(k_norm=k.gain, qk_eps=k.eps))
    if is_gated:
        call.q_gated = True
    stages = blocks.stages(r, layer, blocks.Attention(call, _FRONT, _BLOCK, gqa.DECODE_LAYER))
    head_dim, kv_width = r.value(attention, "head_dim"), len(call.k.values)
    r.expect(attention, num_key_value_groups=len(call.q.values) // (1 + is_gated) // kv_width)
    turned = attention.config.rope_parameters.get("partial_rotary_factor", 1) if is_partial else 1
    specs = [
        CacheSpec(name, kv_width // head_dim, head_dim) for name in ("key_cache", "value_cache")
    ]
    window = r.reads(attention, "sliding_window") and r.value(attention, "sliding_window")
    return Layer(
        r.value(attention, "layer_idx"),
        stages,
        blocks.layout(r, specs),
        tuple(call.attn_norm.shape),
        int(head_dim * turned),
        r.implementation,
        own_window=window or 0,
    )


def _read_mistral(r: Reading, layer: Any) -> Layer:
    """Its attention has no window of its own, and looks up the config's."""
    found = read(r, layer)
    found.own_window = r.value(layer.self_attn, "config.sliding_window") or 0
    return found


DECODERS = [
    *(blocks.Decoder(f"{x}Model", x.lower(), read) for x in ("Llama", "Qwen2", "Qwen3")),
    blocks.Decoder("MistralModel", "mistral", _read_mistral),
    blocks.Decoder("Qwen3VLTextModel", "qwen3_vl_text", read),
]
