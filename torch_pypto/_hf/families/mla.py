"""Reads a layer with multi-head latent attention: DeepSeek V2 to V3.2, and their like."""

from functools import partial
from typing import Any

from torch import nn

from ..._ops.families import mla
from ..._ops.operands import Operands
from ..._ops.weights import Weight
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import CacheSpec
from ..parallel import COLUMNS, LATENT, ROWS
from . import blocks
from .layer import Layer
from .reading import Reading, joined


def _queries(r: Reading, attention: Any) -> tuple[Operands, Weight]:
    """The low-rank stage, if there is one, and the projection after it."""
    if r.reads(attention, "q_lora_rank") and r.value(attention, "q_lora_rank") is None:
        r.ignore(attention, "q_a_proj", "q_a_layernorm", "q_b_proj")
        return Operands(), r.linear(attention, "q_proj", COLUMNS)
    r.ignore(attention, "q_proj")
    down, norm = r.linear(attention, "q_a_proj"), r.norm(attention, "q_a_layernorm")
    up = r.linear(attention, "q_b_proj", COLUMNS)
    return Operands(q_down=down, q_down_norm=norm.gain, qk_eps=norm.eps), up


def _indexer(r: Reading, attention: Any) -> Operands:
    indexer = r.child(attention, "indexer", "Indexer")
    norm = r.child(indexer, "k_norm", nn.LayerNorm)
    call = Operands(
        index_q=r.linear(indexer, "wq_b"),
        index_k=r.linear(indexer, "wk"),
        index_head=r.linear(indexer, "weights_proj"),
        index_norm=r.required(norm, "weight"),
        index_norm_bias=r.required(norm, "bias"),
        index_eps=r.value(norm, "eps"),
        top_k=r.value(indexer, "index_topk"),
    )
    r.ignore(norm, "normalized_shape")
    r.expect(indexer, **{x: r.value(attention, x) for x in ("layer_idx", "qk_rope_head_dim")})
    r.expect(indexer, n_heads=len(call.index_head.values), head_dim=len(call.index_k.values))
    blocks.check_keeps_order(r, indexer, "softmax_scale")
    return call


def read(r: Reading, layer: Any, complex_rope: bool = False, shares_choice: bool = False) -> Layer:
    attention = r.attention(layer)
    if not hasattr(attention, "expand_kv"):
        raise DeclinedError(
            Reason.CACHE, "this version of transformers caches expanded keys: upgrade to 5.27"
        )
    is_sparse = r.reads(attention, "indexer")
    has_indexer = is_sparse and not (shares_choice and r.get(attention, "indexer") is None)
    norm, (low, q_up) = r.norm(attention, "kv_a_layernorm"), _queries(r, attention)
    inputs = blocks.input_norm(r, layer) | low
    indexer = _indexer(r, attention) if has_indexer else Operands()
    call = joined(
        inputs,
        Operands(
            q_up=q_up,
            kv_down=r.linear(attention, "kv_a_proj_with_mqa", LATENT),
            kv_norm=norm.gain,
            qk_eps=norm.eps,
            kv_up=r.linear(attention, "kv_b_proj", COLUMNS),
            o=r.linear(attention, "o_proj", ROWS),
        ),
        Operands() if shares_choice else indexer,
    )
    head_dim, rope_dim = r.value(attention, "qk_head_dim"), r.value(attention, "qk_rope_head_dim")
    call.heads = heads = len(call.q_up.values) // head_dim
    call.scale = r.value(attention, "scaling")
    if complex_rope:
        call.interleaved = True
    else:
        call.deinterleave = is_sparse or bool(r.value(attention, "config.rope_interleave"))
    r.expect(
        attention,
        num_key_value_groups=1,
        kv_lora_rank=len(call.kv_norm),
        qk_nope_head_dim=head_dim - rope_dim,
        v_head_dim=call.o.inputs // heads,
    )
    block = partial(blocks.summed, mla.MLA_BLOCK)
    front = blocks.Attention(call, [(mla.MLA_FRONT, "attended")], block)
    stages = blocks.stages(r, layer, front)
    if has_indexer and shares_choice:  # an op of its own, whose result later layers can be given
        choosing = inputs | indexer | Operands(index_deinterleave=True)
        stages = blocks.taking(r, choosing, (mla.LIGHTNING_INDEXER, "selected")) + stages
    specs = [
        CacheSpec("latent_cache", None, len(call.kv_norm)),
        CacheSpec("rope_cache", None, rope_dim),
        *([CacheSpec("index_cache", None, len(indexer.index_k.values))] if has_indexer else []),
    ]
    return Layer(
        r.value(attention, "layer_idx"),
        stages,
        blocks.layout(r, specs),
        tuple(call.attn_norm.shape),
        rope_dim,
        r.implementation,
        halves_of_rope=call.deinterleave,
        complex_rope=complex_rope,
        shares_choice=shares_choice,
    )


DECODERS = [
    blocks.Decoder("DeepseekV2Model", "deepseek_v2", partial(read, complex_rope=True)),
    blocks.Decoder("DeepseekV3Model", "deepseek_v3", read),
    blocks.Decoder("DeepseekV32Model", "deepseek_v32", read, "indexed_attention"),
    blocks.Decoder("Glm4MoeLiteModel", "glm4_moe_lite", read),
    blocks.Decoder(
        "GlmMoeDsaModel", "glm_moe_dsa", partial(read, shares_choice=True), "indexed_attention"
    ),
]
