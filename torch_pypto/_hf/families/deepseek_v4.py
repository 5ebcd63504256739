"""Reads a DeepSeek V4 layer."""

from typing import Any

import torch

from ..._ops.families import deepseek_v4
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import CacheSpec
from . import feed_forward
from .blocks import check_keeps_order, check_taken, layout
from .layer import Layer, Named, Stage
from .reading import Reading, joined

_ENTRY_ROPE = "compress"


def _bare_norm(r: Reading, owner: Any, name: str) -> Named:
    return {"eps": r.value(r.child(owner, name, "UnweightedRMSNorm"), "variance_epsilon")}


def _connection(r: Reading, layer: Any, name: str, norm: str) -> Named:
    module = r.child(layer, name, "HyperConnection")
    named = r.tensors(module, mix_weight="fn", mix_base="base", mix_scale="scale")
    streams = r.value(module, "hc_mult")
    if len(named["mix_base"]) != (2 + streams) * streams:
        raise DeclinedError(Reason.PATTERN, f"a hyper-connection does not mix {streams} streams")
    return joined(
        named,
        _bare_norm(r, module, "input_norm"),
        r.norm(layer, norm, "block_norm"),
        {"mix_eps": r.value(module, "hc_eps")},
        {"sinkhorn_steps": r.value(module, "hc_sinkhorn_iters")},
    )


def head(r: Reading, module: Any) -> Named:
    r.enter(module)
    named = joined(
        r.tensors(module, mix_weight="hc_fn", mix_base="hc_base", mix_scale="hc_scale"),
        _bare_norm(r, module, "input_norm"),
        {"mix_eps": r.value(module, "eps")},
    )
    r.finish()
    return named


def _check_rope(r: Reading, owner: Any) -> None:
    """Each compressor and indexer has a RoPE of its own, and the ops take the decoder's tables."""
    found = []
    for module in (r.child(owner, "rotary_emb", "RotaryEmbedding"), r.rope):
        r.watch.module(module)
        r.watch.contents(module.rope_type)
        if "dynamic" in (kind := module.rope_type[_ENTRY_ROPE]) or kind == "longrope":
            raise DeclinedError(Reason.PATTERN, f"compressed entries have {kind} RoPE")
        frequencies = getattr(module, f"{_ENTRY_ROPE}_inv_freq")
        if not frequencies.is_inference():
            r.watch.attribute(frequencies, "_version")
        found.append((getattr(module, f"{_ENTRY_ROPE}_attention_scaling"), frequencies.cpu()))
    if found[0][0] != found[1][0] or not torch.equal(found[0][1], found[1][1]):
        raise DeclinedError(Reason.PATTERN, "a compressor's RoPE is not the decoder's")


def _pool(r: Reading, module: Any, prefix: str, index: int) -> Named:
    _check_rope(r, module)
    named = joined(
        r.linear(module, "kv_proj", f"{prefix}pool_kv"),
        r.linear(module, "gate_proj", f"{prefix}pool_gate"),
        r.tensors(module, **{f"{prefix}pool_offsets": "position_bias"}),
        r.norm(module, "kv_norm", f"{prefix}pool_norm"),
    )
    r.expect(module, layer_idx=index, compress_rate=len(named[f"{prefix}pool_offsets"]))
    return named


def _compressor(r: Reading, attention: Any, index: int) -> Named:
    if r.get(attention, "compressor") is None:
        return {}
    module = r.child(attention, "compressor", "Compressor")
    named = _pool(r, module, "", index)
    r.expect(attention, rope_layer_type=_ENTRY_ROPE)
    r.expect(module, overlap_groups=len(named["pool_kv_weight"]) // len(named["pool_norm"]) - 1)
    if r.get(module, "indexer") is None:
        return named
    indexer = r.child(module, "indexer", "Indexer")
    scorer = r.child(indexer, "scorer", "IndexerScorer")
    named = joined(
        named,
        _pool(r, indexer, "index_", index),
        r.linear(indexer, "q_b_proj", "index_q"),
        r.linear(scorer, "weights_proj", "index_head"),
        {"top_k": r.value(indexer, "index_topk")},
    )
    heads, width = len(named["index_head_weight"]), len(named["index_pool_norm"])
    r.expect(indexer, num_heads=heads, head_dim=width)
    check_keeps_order(r, scorer, "softmax_scale", "weights_scaling")
    return named


def _cache_specs(named: Named, window: int) -> list[CacheSpec]:
    rate = len(named["pool_offsets"]) if "pool_offsets" in named else 0
    overlaps = rate and len(named["pool_kv_weight"]) > len(named["pool_norm"])
    history = max(window, 2 * rate if overlaps else rate)
    specs = [CacheSpec("latent_cache", None, len(named["kv_norm"]), history=history)]
    for prefix in ("", "index_"):
        if (weight := named.get(f"{prefix}pool_kv_weight")) is not None:
            specs += [
                CacheSpec(f"{prefix}state_cache", None, 2 * len(weight), history=history),
                CacheSpec(f"{prefix}entry_cache", None, len(named[f"{prefix}pool_norm"]), rate),
            ]
    return specs


def read(r: Reading, layer: Any) -> Layer:
    attention = r.attention(layer)
    index = r.value(attention, "layer_idx")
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
        _compressor(r, attention, index),
        {"scale": r.value(attention, "scaling")},
    )
    heads, width = len(first["sinks"]), len(first["kv_norm"])
    groups = heads * width // first["o_down_weight"].shape[1]
    r.expect(attention, num_key_value_groups=heads, head_dim=width, **{"config.o_groups": groups})
    r.expect(grouped, n_groups=groups)
    if r.implementation != "eager":
        raise DeclinedError(Reason.MODULE, f"{r.implementation} attention may leave out the sinks")
    mixture = feed_forward.read(r, layer)
    if r.split.group is not None:
        raise DeclinedError(Reason.MODULE, "a layer with hyper-connections is split over ranks")
    second = joined(_connection(r, layer, "ffn_hc", "post_attention_layernorm"), mixture.named)
    window, rope = (
        r.value(attention, "config.sliding_window"),
        r.value(attention, "rope_layer_type"),
    )
    r.ignore(attention, "sliding_window")  # eager attention takes its window from the mask
    hidden = len(first["block_norm"])
    return Layer(
        index,
        check_taken(first, [Stage(deepseek_v4.HYPER_ATTENTION, first, "streams")])
        + check_taken(second, [Stage(deepseek_v4.HYPER_MOE, second, "streams")]),
        layout(r, _cache_specs(first, window), window),
        (first["mix_weight"].shape[1] // hidden, hidden),
        2 * len(getattr(r.rope, f"{rope}_inv_freq")),
        r.implementation,
        rope,
        mixture.expert_table,
    )
