"""Reads a DeepSeek V4 layer."""

from typing import Any

from ..._contracts import hyper
from ..._errors import DeclinedError, Reason
from ..plan import Layer, Named, Stage, Store
from ..reading import Reading, joined
from . import feed_forward
from .blocks import check_taken


def _bare_norm(r: Reading, owner: Any, name: str) -> Named:
    return {"eps": r.value(r.child(owner, name, "UnweightedRMSNorm"), "variance_epsilon")}


def _connection(r: Reading, layer: Any, name: str, norm: str) -> Named:
    module = r.child(layer, name, "HyperConnection")
    return joined(
        r.tensors(module, mix_weight="fn", mix_base="base", mix_scale="scale"),
        _bare_norm(r, module, "input_norm"),
        r.norm(layer, norm, "block_norm"),
        {"mix_eps": r.value(module, "hc_eps")},
        {"sinkhorn_steps": r.value(module, "hc_sinkhorn_iters")},
    )


def head(r: Reading, module: Any) -> Named:
    return joined(
        r.tensors(module, mix_weight="hc_fn", mix_base="hc_base", mix_scale="hc_scale"),
        _bare_norm(r, module, "input_norm"),
        {"mix_eps": r.value(module, "eps")},
    )


def _pool(r: Reading, module: Any, prefix: str) -> Named:
    r.child(module, "rotary_emb", "RotaryEmbedding")
    return joined(
        r.linear(module, "kv_proj", f"{prefix}pool_kv"),
        r.linear(module, "gate_proj", f"{prefix}pool_gate"),
        r.tensors(module, **{f"{prefix}pool_offsets": "position_bias"}),
        r.norm(module, "kv_norm", f"{prefix}pool_norm"),
    )


def _compressor(r: Reading, module: Any) -> Named:
    if r.peek(module, "indexer") is None:
        return _pool(r, module, "")
    indexer = r.child(module, "indexer", "Indexer")
    return joined(
        _pool(r, module, ""),
        _pool(r, indexer, "index_"),
        r.linear(indexer, "q_b_proj", "index_q"),
        r.linear(r.child(indexer, "scorer", "IndexerScorer"), "weights_proj", "index_head"),
        {"top_k": r.value(indexer, "index_topk")},
    )


def _stores(named: Named, window: int) -> list[Store]:
    rate = len(named["pool_offsets"]) if "pool_offsets" in named else 0
    overlaps = rate and len(named["pool_kv_weight"]) > len(named["pool_norm"])
    history = max(window, 2 * rate if overlaps else rate)
    stores = [Store("latent_cache", None, len(named["kv_norm"]), history=history)]
    for prefix in ("", "index_"):
        if (weight := named.get(f"{prefix}pool_kv_weight")) is not None:
            stores += [
                Store(f"{prefix}state_cache", None, 2 * len(weight), history=history),
                Store(f"{prefix}entry_cache", None, len(named[f"{prefix}pool_norm"]), rate),
            ]
    return stores


def read(r: Reading, layer: Any) -> Layer:
    attention, compressor = r.attention(layer), None
    if r.peek(attention, "compressor") is not None:
        compressor = r.child(attention, "compressor", "Compressor")
    grouped = r.child(attention, "o_a_proj", "GroupedLinear")
    first = joined(
        _connection(r, layer, "attn_hc", "input_layernorm"),
        r.linear(attention, "q_a_proj", "q_down"),
        r.norm(attention, "q_a_norm", "q_down_norm"),
        r.linear(attention, "q_b_proj", "q_up"),
        _bare_norm(r, attention, "q_b_norm"),
        r.linear(attention, "kv_proj", "kv_down"),
        r.norm(attention, "kv_norm", "kv_norm"),
        r.tensors(attention, sinks="sinks"),
        r.tensors(grouped, o_down_weight="weight"),
        r.linear(attention, "o_b_proj", "o_up"),
        {} if compressor is None else _compressor(r, compressor),
        {"scale": r.value(attention, "scaling")},
    )
    mixture = feed_forward.read(r, layer)
    if r.split.group is not None:
        raise DeclinedError(Reason.MODULE, "a layer with hyper-connections is split over ranks")
    second = joined(_connection(r, layer, "ffn_hc", "post_attention_layernorm"), mixture.named)
    window = r.value(attention, "sliding_window")
    return Layer(
        r.value(attention, "layer_idx"),
        check_taken(first, [Stage(hyper.HYPER_ATTENTION, first, "streams")])
        + check_taken(second, [Stage(hyper.HYPER_MOE, second, "streams")]),
        _stores(first, window),
        r.device,
        window,
        r.value(attention, "rope_layer_type"),
        None if compressor is None else compressor.rotary_emb,
        mixture.expert_table,
    )
