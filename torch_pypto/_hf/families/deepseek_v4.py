"""Reads a DeepSeek V4 layer."""

from typing import Any

import torch
from torch import Tensor

from ..._ops.families import deepseek_v4
from ..._ops.operands import Operands
from ..._ops.weights import Weight
from ..._runtime.errors import DeclinedError, Reason
from ..cache.layout import CacheSpec
from . import feed_forward
from .blocks import Decoder, check_keeps_order, layout, taking
from .layer import Layer
from .reading import Norm, Reading, joined

_ENTRY_ROPE = "compress"
_WHOLE = [(deepseek_v4.HYPER_MOE, "streams")]
_SPLIT = [(deepseek_v4.HYPER_MOE_BLOCK, "hidden"), (deepseek_v4.HYPER_WRITE, "streams")]


def _bare_norm(r: Reading, owner: Any, name: str) -> Operands:
    return Operands(eps=r.value(r.child(owner, name, "UnweightedRMSNorm"), "variance_epsilon"))


def _mix(r: Reading, module: Any, prefix: str, eps: str) -> Operands:
    return _bare_norm(r, module, "input_norm") | Operands(
        mix=r.weight(module, f"{prefix}fn"),
        mix_base=r.required(module, f"{prefix}base"),
        mix_scale=r.required(module, f"{prefix}scale"),
        mix_eps=r.value(module, eps),
    )


def _connection(r: Reading, layer: Any, name: str, norm: str) -> Operands:
    module = r.child(layer, name, "HyperConnection")
    call, streams = _mix(r, module, "", "hc_eps"), r.value(module, "hc_mult")
    if len(call.mix_base) != (2 + streams) * streams:
        raise DeclinedError(Reason.PATTERN, f"a hyper-connection does not mix {streams} streams")
    (gain, eps, _), steps = r.norm(layer, norm), r.value(module, "hc_sinkhorn_iters")
    return joined(call, Operands(block_norm=gain, eps=eps, sinkhorn_steps=steps))


def head(r: Reading, module: Any) -> Operands:
    r.enter(module)
    r.check_dtypes(call := _mix(r, module, "hc_", "eps"))
    r.finish()
    return call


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


def _compressor(r: Reading, module: Any, index: int) -> tuple[Weight, Weight, Tensor, Norm]:
    _check_rope(r, module)
    offsets = r.required(module, "position_bias")
    r.expect(module, layer_idx=index, compress_rate=len(offsets))
    kv, gate = r.linear(module, "kv_proj"), r.linear(module, "gate_proj")
    return kv, gate, offsets, r.norm(module, "kv_norm")


def _compression(r: Reading, attention: Any, index: int) -> Operands:
    if r.get(attention, "compressor") is None:
        return Operands()
    module = r.child(attention, "compressor", "Compressor")
    kv, gate, offsets, (gain, eps, _) = _compressor(r, module, index)
    own = Operands(pool_kv=kv, pool_gate=gate, pool_offsets=offsets, pool_norm=gain, eps=eps)
    r.expect(attention, rope_layer_type=_ENTRY_ROPE)
    r.expect(module, overlap_groups=len(kv.values) // len(gain) - 1)
    if r.get(module, "indexer") is None:
        return own
    indexer = r.child(module, "indexer", "Indexer")
    scorer = r.child(indexer, "scorer", "IndexerScorer")
    kv, gate, offsets, (gain, eps, _) = _compressor(r, indexer, index)
    call = Operands(
        index_pool_kv=kv,
        index_pool_gate=gate,
        index_pool_offsets=offsets,
        index_pool_norm=gain,
        eps=eps,
        index_q=r.linear(indexer, "q_b_proj"),
        index_head=r.linear(scorer, "weights_proj"),
        top_k=r.value(indexer, "index_topk"),
    )
    heads, width = len(call.index_head.values), len(call.index_pool_norm)
    r.expect(indexer, num_heads=heads, head_dim=width)
    check_keeps_order(r, scorer, "softmax_scale", "weights_scaling")
    return joined(own, call)


def _cache_specs(call: Operands, window: int) -> list[CacheSpec]:
    history, specs = window, []
    for prefix in ("", "index_"):
        if found := call.compressor(of_indexer=bool(prefix)):
            rate, inputs, width = len(found.offsets), len(found.kv.values), len(found.norm)
            history = history if prefix else max(window, inputs // width * rate)
            specs += [
                CacheSpec(f"{prefix}state_cache", None, 2 * inputs, history=history),
                CacheSpec(f"{prefix}entry_cache", None, width, rate),
            ]
    return [CacheSpec("latent_cache", None, len(call.kv_norm), history=history), *specs]


def read(r: Reading, layer: Any) -> Layer:
    attention = r.attention(layer)
    index = r.value(attention, "layer_idx")
    grouped = r.child(attention, "o_a_proj", "GroupedLinear")
    q_norm, kv_norm = r.norm(attention, "q_a_norm"), r.norm(attention, "kv_norm")
    first = joined(
        _connection(r, layer, "attn_hc", "input_layernorm"),
        _bare_norm(r, attention, "q_b_norm"),
        Operands(q_down_norm=q_norm.gain, eps=q_norm.eps),
        Operands(
            q_down=r.linear(attention, "q_a_proj"),
            q_up=r.linear(attention, "q_b_proj"),
            kv_down=r.linear(attention, "kv_proj"),
            kv_norm=kv_norm.gain,
            eps=kv_norm.eps,
            sinks=r.required(attention, "sinks"),
            o_down=r.weight(grouped),
            o_up=r.linear(attention, "o_b_proj"),
            scale=r.value(attention, "scaling"),
        ),
        _compression(r, attention, index),
    )
    heads, width = len(first.sinks), len(first.kv_norm)
    groups = heads * width // first.o_down.values.shape[1]
    r.expect(attention, num_key_value_groups=heads, head_dim=width, **{"config.o_groups": groups})
    r.expect(grouped, n_groups=groups)
    if r.implementation != "eager":
        raise DeclinedError(
            Reason.MODULE,
            f"{r.implementation} attention may leave out the sinks: "
            "load the model with eager attention",
        )
    mixture = feed_forward.read(r, layer)
    second = joined(_connection(r, layer, "ffn_hc", "post_attention_layernorm"), mixture.call)
    window, rope = (
        r.value(attention, "config.sliding_window"),
        r.value(attention, "rope_layer_type"),
    )
    r.ignore(attention, "sliding_window")  # eager attention takes its window from the mask
    hidden = first.o_up.values.shape[0]
    return Layer(
        index,
        taking(r, first, (deepseek_v4.HYPER_ATTENTION, "streams"))
        + taking(r, second, *(_SPLIT if mixture.is_split else _WHOLE), group=r.split.group),
        layout(r, _cache_specs(first, window), window),
        (first.mix.values.shape[1] // hidden, hidden),
        2 * len(getattr(r.rope, f"{rope}_inv_freq")),
        r.implementation,
        rope,
        mixture.expert_table,
    )


DECODERS = [Decoder("DeepseekV4Model", "deepseek_v4", read, "compression")]
