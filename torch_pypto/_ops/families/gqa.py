"""A decoder layer with grouped-query attention and an MLP: Qwen3, Qwen2 and Llama."""

from itertools import pairwise

import torch
from torch import Tensor

from ..adapters import ADAPTERS
from ..contract import Contract
from ..operands import Kind, Operands, Spec
from ..reference import mlp, model_norm, project, rotate, with_residual, write_cache
from ..weights import Weight

_QUERY_CHUNK = 256  # bounds the scores of a long prefill


def _attend(
    call: Operands, query: Tensor, table: Tensor, lengths: Tensor, mask: Tensor | None
) -> Tensor:
    """query: [sequences, n, heads, head_dim]; lengths: [sequences, n]; mask: [..., context]"""
    pages, _, kv_heads, head_dim = call.key_cache.shape
    keys, values = (
        cache[table.clamp(0, pages - 1)].flatten(1, 2)[:, : None if mask is None else mask.shape[2]]
        for cache in (call.key_cache, call.value_cache)
    )
    distance = lengths[..., None] - torch.arange(keys.shape[1], device=keys.device)
    seen = (distance > 0) & (distance <= call.window) if call.window else distance > 0
    grouped = query.float().unflatten(2, (kv_heads, -1))
    scores = torch.einsum("bnhgd,bshd->hgbns", grouped, keys.float()) * call.score_scale(head_dim)
    if mask is not None:
        scores = scores + mask[..., : keys.shape[1]]
    scores = scores.masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    values = values.float().masked_fill(~seen.any(1)[..., None, None], 0)
    return torch.einsum("hgbns,bshd->bnhgd", weights, values).flatten(2).flatten(0, 1)


def _qkv_rope_cache(call: Operands) -> tuple[Tensor, Tensor | None]:
    """The queries, and the logits of their output gates."""
    normed = model_norm(call, call.hidden, call.attn_norm, call.eps, call.attn_norm_bias)

    def heads(weight: Weight) -> Tensor:
        return project(call, weight, normed).unflatten(1, (-1, call.key_cache.shape[-1]))

    def rotated(x: Tensor, norm: Tensor | None) -> Tensor:
        return rotate(model_norm(call, x, norm, call.head_eps()), call)

    query, gate = heads(call.q), None
    if call.q_gated:
        query, gate = query[:, 0::2], query[:, 1::2].flatten(1)
    write_cache(call.key_cache, call.slots, rotated(heads(call.k), call.k_norm))
    write_cache(call.value_cache, call.slots, heads(call.v))
    return rotated(query, call.q_norm).to(call.hidden.dtype), gate


def _paged_attention(call: Operands, query: Tensor) -> Tensor:
    if call.query_starts is None:
        mask = None if call.mask is None else call.mask[:, None]
        out = _attend(call, query[:, None], call.block_table, call.lengths[:, None], mask)
        return out.to(query.dtype)
    out = query.new_zeros(len(query), query[0].numel())
    starts = call.query_starts.clamp(0, len(query)).tolist()
    for table, (start, stop) in zip(call.block_table, pairwise(starts), strict=True):
        for first in range(start, stop, _QUERY_CHUNK):
            rows = slice(first, min(first + _QUERY_CHUNK, stop))
            mask = None if call.mask is None else call.mask[None, rows]
            out[rows] = _attend(
                call, query[None, rows], table[None], call.lengths[None, rows], mask
            )
    return out


def _front(call: Operands) -> Tensor:
    query, gate = _qkv_rope_cache(call)
    attended = _paged_attention(call, query)
    return attended if gate is None else (attended * gate.sigmoid()).to(attended.dtype)


def output_mlp(call: Operands, attended: Tensor) -> Tensor:
    residual = call.hidden + project(call, call.o, attended)
    normed = model_norm(call, residual, call.mlp_norm, call.eps, call.mlp_norm_bias)
    return (residual + mlp(call, normed)).to(call.hidden.dtype)


def _attention_block(call: Operands) -> Tensor:
    return with_residual(call, project(call, call.o, _front(call)))


def _mlp_block(call: Operands) -> Tensor:
    normed = model_norm(call, call.hidden, call.mlp_norm, call.eps, call.mlp_norm_bias)
    return with_residual(call, mlp(call, normed))


def _layer(call: Operands) -> Tensor:
    return output_mlp(call, _front(call))


def _lm_head(call: Operands) -> Tensor:
    normed = model_norm(call, call.hidden, call.final_norm, call.eps, call.final_norm_bias)
    return project(call, call.head, normed)


_QKV = "attn_norm q_weight k_weight v_weight"
_MLP = "o_weight mlp_norm gate_weight up_weight down_weight"
_WRITE = "cos sin key_cache value_cache slots"
_QKV_OPTIONS = "q_norm k_norm q_bias k_bias v_bias"
_MLP_OPTIONS = "o_bias gate_bias up_bias down_bias"
_LAYER = f"hidden {_QKV} {_MLP} {_WRITE} block_table lengths"
_QKV_QUANTIZED = "q_weight_scale k_weight_scale v_weight_scale attn_norm_bias"
_MLP_QUANTIZED = "o_weight_scale gate_weight_scale up_weight_scale down_weight_scale mlp_norm_bias"
_LAYER_OPTIONS = (
    f"mask {_QKV_OPTIONS} {_MLP_OPTIONS} eps qk_eps scale window interleaved executor "
    f"{_QKV_QUANTIZED} {_MLP_QUANTIZED}"
)
_GATED = "zero_centered q_gated"

DECODE_LAYER = Contract(
    "decode_layer",
    _LAYER,
    _LAYER_OPTIONS,
    Spec("tokens hidden"),
    _layer,
    starts_layer=True,
    ends_layer=True,
    later=f"{_GATED} {ADAPTERS}",
)
PREFILL_LAYER = Contract(
    "prefill_layer",
    f"{_LAYER} query_starts",
    _LAYER_OPTIONS,
    Spec("tokens hidden"),
    _layer,
    starts_layer=True,
    ends_layer=True,
    later=f"{_GATED} {ADAPTERS}",
)
QKV_ROPE_CACHE = Contract(
    "qkv_rope_cache",
    f"hidden {_QKV} {_WRITE}",
    f"{_QKV_OPTIONS} eps qk_eps interleaved executor {_QKV_QUANTIZED}",
    Spec("tokens heads head_dim"),
    lambda call: _qkv_rope_cache(call)[0],
    starts_layer=True,
    chained=1,
    later=f"zero_centered {ADAPTERS}",
)
PAGED_ATTENTION = Contract(
    "paged_attention",
    "query key_cache value_cache block_table lengths",
    "query_starts mask scale window executor",
    Spec("tokens q_width"),
    lambda call: _paged_attention(call, call.query),
)
OUTPUT_MLP = Contract(
    "output_mlp",
    f"hidden attended {_MLP}",
    f"{_MLP_OPTIONS} eps executor {_MLP_QUANTIZED}",
    Spec("tokens hidden"),
    lambda call: output_mlp(call, call.attended),
    ends_layer=True,
    later=f"zero_centered {ADAPTERS}",
)
LM_HEAD = Contract(
    "lm_head",
    "hidden head_weight",
    "final_norm head_bias eps executor head_weight_scale final_norm_bias",
    Spec("tokens vocab", Kind.FLOAT32),
    _lm_head,
    chained=1,
    later=f"zero_centered {ADAPTERS}",
)
# What comes before `output_moe`. Unlike `qkv_rope_cache`, it takes queries with gates.
ATTENTION_FRONT = Contract(
    "attention_front",
    f"hidden {_QKV} {_WRITE} block_table lengths",
    f"query_starts mask {_QKV_OPTIONS} eps qk_eps scale window interleaved {_GATED} executor "
    f"{_QKV_QUANTIZED}",
    Spec("tokens q_width"),
    _front,
    starts_layer=True,
    chained=1,
    later=ADAPTERS,
)
# What an int8 projection runs when no larger op has taken it in.
INT8_LINEAR = Contract(
    "int8_linear",
    "hidden linear_weight linear_weight_scale",
    "linear_bias executor",
    Spec("tokens outputs"),
    lambda call: project(call, call.linear, call.hidden).to(call.hidden.dtype),
    chained=0,
)
# The two halves of a layer that is split over ranks. Their results are summed in fp32.
ATTENTION_BLOCK = Contract(
    "attention_block",
    f"hidden {_QKV} o_weight {_WRITE} block_table lengths",
    f"query_starts mask {_QKV_OPTIONS} o_bias eps qk_eps scale window interleaved residual "
    f"executor {_QKV_QUANTIZED} o_weight_scale",
    Spec("tokens hidden", Kind.FLOAT32),
    _attention_block,
    starts_layer=True,
    later=f"{_GATED} {ADAPTERS}",
)
MLP_BLOCK = Contract(
    "mlp_block",
    "hidden mlp_norm gate_weight up_weight down_weight",
    "gate_bias up_bias down_bias eps residual executor "
    "gate_weight_scale up_weight_scale down_weight_scale mlp_norm_bias",
    Spec("tokens hidden", Kind.FLOAT32),
    _mlp_block,
    ends_layer=True,
    later=f"zero_centered {ADAPTERS}",
)

CONTRACTS = (
    *(DECODE_LAYER, PREFILL_LAYER, QKV_ROPE_CACHE, PAGED_ATTENTION, OUTPUT_MLP),
    *(ATTENTION_FRONT, LM_HEAD, INT8_LINEAR, ATTENTION_BLOCK, MLP_BLOCK),
)
