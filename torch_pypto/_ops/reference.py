"""The definition of the dense ops in plain PyTorch, and the pieces that all ops share.

Arithmetic is in fp32. Values are rounded to the weight's dtype where they enter a projection, and
to the model's where they are cached or returned. Indices are clamped, because on a device nothing
has checked them.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Operands

_QUERY_CHUNK = 256  # bounds the scores of a long prefill
_LEAST_SCALE = 1e-30  # of an all-zero row


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, bias: Tensor | None = None) -> Tensor:
    y = x if weight is None else F.rms_norm(x.float(), weight.shape, weight.float(), eps)
    return y if bias is None else y + bias


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, n] -> whole numbers within 127, ties to even, and their [rows, 1] scale. In fp32."""
    x = x.float()
    scale = (x.abs().amax(1, keepdim=True) / 127).clamp(min=_LEAST_SCALE)
    return (x / scale).round(), scale


def multiply(x: Tensor, weight: Tensor, weight_scale: Tensor | None, like: torch.dtype) -> Tensor:
    """x @ weight.T, with `x` first rounded to `like`, or to int8 if the weight is."""
    if weight_scale is None:
        return F.linear(x.to(like).float(), weight.float())
    codes, scale = quantize_rows(x)
    # Not every device multiplies integers. Up to 2^24, these sums are exactly int32's.
    return F.linear(codes, weight.float()) * scale * weight_scale.T


def project(call: Operands, name: str, x: Tensor) -> Tensor:
    """By the arguments `{name}_weight`, `{name}_weight_scale` and `{name}_bias`."""
    weight_scale, bias = (
        getattr(call, f"{name}_{part}", None) for part in ("weight_scale", "bias")
    )
    y = multiply(x, getattr(call, f"{name}_weight"), weight_scale, call.dtype())
    return y if bias is None else y + bias


def swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def mlp(call: Operands, normed: Tensor) -> Tensor:
    gate, up = project(call, "gate", normed), project(call, "up", normed)
    return project(call, "down", swiglu(gate, up, call.swiglu_limit))


def with_residual(call: Operands, branch: Tensor) -> Tensor:
    return call.hidden + branch if call.residual else branch


def turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """RoPE. x: [tokens, heads, rope_dim]"""
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    else:
        low, high = x.chunk(2, -1)
        turned = torch.cat([-high, low], -1)
    return x * cos[:, None] + turned * sin[:, None]


def rotate(x: Tensor, call: Operands) -> Tensor:
    return turn(x, call.cos, call.sin, call.interleaved)


def write_cache(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """cache: [pages, page_size, ...]; rows: [tokens, ...]"""
    pages, page_size = cache.shape[:2]
    real = (slots >= 0) & (slots < pages * page_size)
    # Dropping rows would need a sync, so a padding row repeats the first real row's write.
    source = torch.where(real, torch.arange(len(slots), device=slots.device), real.int().argmax())
    target = slots[source].clamp(0, pages * page_size - 1)
    index = target // page_size, target % page_size
    cache[index] = torch.where(real.any(), rows[source].to(cache.dtype), cache[index])


def attend(
    call: Operands, query: Tensor, table: Tensor, lengths: Tensor, mask: Tensor | None
) -> Tensor:
    """query: [sequences, n, heads, head_dim]; lengths: [sequences, n]; mask: [..., context]"""
    pages, _, kv_heads, _ = call.key_cache.shape
    keys, values = (
        cache[table.clamp(0, pages - 1)].flatten(1, 2)[:, : None if mask is None else mask.shape[2]]
        for cache in (call.key_cache, call.value_cache)
    )
    distance = lengths[..., None] - torch.arange(keys.shape[1], device=keys.device)
    seen = (distance > 0) & (distance <= call.window) if call.window else distance > 0
    grouped = query.float().unflatten(2, (kv_heads, -1))
    scores = torch.einsum("bnhgd,bshd->hgbns", grouped, keys.float()) * call.score_scale()
    if mask is not None:
        scores = scores + mask[..., : keys.shape[1]]
    scores = scores.masked_fill(~seen, -torch.inf)
    weights = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    values = values.float().masked_fill(~seen.any(1)[..., None, None], 0)
    return torch.einsum("hgbns,bshd->bnhgd", weights, values).flatten(2).flatten(0, 1)


def qkv_rope_cache(call: Operands) -> Tensor:
    normed = rms_norm(call.hidden, call.attn_norm, call.eps, call.attn_norm_bias)

    def heads(name: str, norm: Tensor | None) -> Tensor:
        split = project(call, name, normed).unflatten(1, (-1, call.key_cache.shape[-1]))
        return rms_norm(split, norm, call.head_eps())

    query = rotate(heads("q", call.q_norm), call)
    write_cache(call.key_cache, call.slots, rotate(heads("k", call.k_norm), call))
    write_cache(call.value_cache, call.slots, heads("v", None))
    return query.to(call.hidden.dtype)


def paged_attention(call: Operands, query: Tensor) -> Tensor:
    if call.query_starts is None:
        mask = None if call.mask is None else call.mask[:, None]
        out = attend(call, query[:, None], call.block_table, call.lengths[:, None], mask)
        return out.to(query.dtype)
    out = query.new_zeros(len(query), query[0].numel())
    starts = call.query_starts.clamp(0, len(query)).tolist()
    for table, (start, stop) in zip(call.block_table, pairwise(starts), strict=True):
        for first in range(start, stop, _QUERY_CHUNK):
            rows = slice(first, min(first + _QUERY_CHUNK, stop))
            mask = None if call.mask is None else call.mask[None, rows]
            out[rows] = attend(call, query[None, rows], table[None], call.lengths[None, rows], mask)
    return out


def output_mlp(call: Operands, attended: Tensor) -> Tensor:
    residual = call.hidden + project(call, "o", attended)
    normed = rms_norm(residual, call.mlp_norm, call.eps, call.mlp_norm_bias)
    return (residual + mlp(call, normed)).to(call.hidden.dtype)


def attention_block(call: Operands) -> Tensor:
    return with_residual(call, project(call, "o", paged_attention(call, qkv_rope_cache(call))))


def mlp_block(call: Operands) -> Tensor:
    normed = rms_norm(call.hidden, call.mlp_norm, call.eps, call.mlp_norm_bias)
    return with_residual(call, mlp(call, normed))


def layer(call: Operands) -> Tensor:
    return output_mlp(call, paged_attention(call, qkv_rope_cache(call)))


def lm_head(call: Operands) -> Tensor:
    normed = rms_norm(call.hidden, call.final_norm, call.eps, call.final_norm_bias)
    return project(call, "head", normed)
