"""Reads a layer with multi-head latent attention: DeepSeek V3 and V3.2."""

from typing import Any

from torch import nn

from ..._ops.families import mla
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import CacheSpec
from ..parallel import COLUMNS, LATENT, ROWS
from . import blocks
from .layer import Layer, Named
from .reading import Reading, joined


def _queries(r: Reading, attention: Any) -> Named:
    if r.reads(attention, "q_lora_rank") and r.value(attention, "q_lora_rank") is None:
        r.ignore(attention, "q_a_proj", "q_a_layernorm", "q_b_proj")
        return r.linear(attention, "q_proj", "q_up", COLUMNS)
    r.ignore(attention, "q_proj")
    return joined(
        r.linear(attention, "q_a_proj", "q_down"),
        r.norm(attention, "q_a_layernorm", "q_down_norm", "qk_eps"),
        r.linear(attention, "q_b_proj", "q_up", COLUMNS),
    )


def _indexer(r: Reading, attention: Any) -> Named:
    indexer = r.child(attention, "indexer", "Indexer")
    norm = r.child(indexer, "k_norm", nn.LayerNorm)
    named = joined(
        r.linear(indexer, "wq_b", "index_q"),
        r.linear(indexer, "wk", "index_k"),
        r.linear(indexer, "weights_proj", "index_head"),
        r.tensors(norm, index_norm="weight", index_norm_bias="bias"),
        {"index_eps": r.value(norm, "eps"), "top_k": r.value(indexer, "index_topk")},
    )
    r.ignore(norm, "normalized_shape")
    r.expect(indexer, **{x: r.value(attention, x) for x in ("layer_idx", "qk_rope_head_dim")})
    r.expect(
        indexer, n_heads=len(named["index_head_weight"]), head_dim=len(named["index_k_weight"])
    )
    blocks.check_keeps_order(r, indexer, "softmax_scale")
    return named


def read(r: Reading, layer: Any) -> Layer:
    attention = r.attention(layer)
    if not hasattr(attention, "expand_kv"):
        raise DeclinedError(Reason.CACHE, "this version of transformers caches expanded keys")
    is_sparse = r.reads(attention, "indexer")
    named = joined(
        r.norm(layer, "input_layernorm", "attn_norm"),
        _queries(r, attention),
        r.linear(attention, "kv_a_proj_with_mqa", "kv_down", LATENT),
        r.norm(attention, "kv_a_layernorm", "kv_norm", "qk_eps"),
        r.linear(attention, "kv_b_proj", "kv_up", COLUMNS),
        r.linear(attention, "o_proj", "o", ROWS),
        _indexer(r, attention) if is_sparse else {},
    )
    head_dim, rope_dim = r.value(attention, "qk_head_dim"), r.value(attention, "qk_rope_head_dim")
    named["heads"] = heads = len(named["q_up_weight"]) // head_dim
    named["scale"] = r.value(attention, "scaling")
    named["deinterleave"] = is_sparse or bool(r.value(attention, "config.rope_interleave"))
    r.expect(
        attention,
        num_key_value_groups=1,
        kv_lora_rank=len(named["kv_norm"]),
        qk_nope_head_dim=head_dim - rope_dim,
        v_head_dim=named["o_weight"].shape[1] // heads,
    )
    front = blocks.Attention(named, [(mla.MLA_FRONT, "attended")], mla.MLA_BLOCK)
    stages = blocks.stages(r, layer, front)
    specs = [
        CacheSpec("latent_cache", None, len(named["kv_norm"])),
        CacheSpec("rope_cache", None, rope_dim),
        *([CacheSpec("index_cache", None, len(named["index_k_weight"]))] if is_sparse else []),
    ]
    return Layer(
        r.value(attention, "layer_idx"),
        stages,
        blocks.layout(r, specs),
        tuple(named["attn_norm"].shape),
        rope_dim,
        r.implementation,
        halves_of_rope=named["deinterleave"],
    )
