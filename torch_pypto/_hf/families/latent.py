"""Reads a layer with multi-head latent attention: DeepSeek V3 and V3.2."""

from typing import Any

from torch import nn

from ..._contracts import latent
from ..plan import Layer, Named, Store
from ..reading import Reading, joined
from ..sharding import COLUMNS, LATENT, ROWS
from . import blocks


def _queries(r: Reading, attention: Any) -> Named:
    if r.value(attention, "q_lora_rank") is None:
        return r.linear(attention, "q_proj", "q_up", COLUMNS)
    return joined(
        r.linear(attention, "q_a_proj", "q_down"),
        r.norm(attention, "q_a_layernorm", "q_down_norm", "qk_eps"),
        r.linear(attention, "q_b_proj", "q_up", COLUMNS),
    )


def _indexer(r: Reading, attention: Any) -> Named:
    indexer = r.child(attention, "indexer", "Indexer")
    norm = r.child(indexer, "k_norm", nn.LayerNorm)
    return joined(
        r.linear(indexer, "wq_b", "index_q"),
        r.linear(indexer, "wk", "index_k"),
        r.linear(indexer, "weights_proj", "index_head"),
        r.tensors(norm, index_norm="weight", index_norm_bias="bias"),
        {"index_eps": r.value(norm, "eps"), "top_k": r.value(indexer, "index_topk")},
    )


def read(r: Reading, layer: Any) -> Layer:
    attention, is_sparse = r.attention(layer), "Indexer" in r.classes
    named = joined(
        r.norm(layer, "input_layernorm", "attn_norm"),
        _queries(r, attention),
        r.linear(attention, "kv_a_proj_with_mqa", "kv_down", LATENT),
        r.norm(attention, "kv_a_layernorm", "kv_norm", "qk_eps"),
        r.linear(attention, "kv_b_proj", "kv_up", COLUMNS),
        r.linear(attention, "o_proj", "o", ROWS),
        _indexer(r, attention) if is_sparse else {},
    )
    named["heads"] = len(named["q_up_weight"]) // r.value(attention, "qk_head_dim")
    named["scale"] = r.value(attention, "scaling")
    named["deinterleave"] = is_sparse or bool(r.value(attention.config, "rope_interleave"))
    front = blocks.Attention(named, [(latent.MLA_FRONT, "attended")], latent.MLA_BLOCK)
    stages = blocks.stages(r, layer, front)
    stores = [
        Store("latent_cache", None, len(named["kv_norm"])),
        Store("rope_cache", None, r.value(attention, "qk_rope_head_dim")),
        *([Store("index_cache", None, len(named["index_norm"]))] if is_sparse else []),
    ]
    return Layer(r.value(attention, "layer_idx"), stages, stores, r.device)
