"""Each op as launches. Nothing here reads a tensor's values, so a step can be captured."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_pypto_kernels.triton import attention, rope
from triton import cdiv, next_power_of_2

from ..._ops.operands import Operands
from . import gated_delta
from .projecting import Projection
from .tiles import Tiles

_LEAST = 16  # of each side of a `tl.dot`
_MOST_SPLITS = 32


def _caches(call: Operands) -> list[Any]:
    return [x for cache in (call.key_cache, call.value_cache) for x in (cache, *cache.stride()[:3])]


def _lanes(head_dim: int) -> int:
    return max(next_power_of_2(head_dim), _LEAST)


def qkv_rope_cache(call: Operands, tiles: Tiles) -> tuple[Tensor, Tensor | None]:
    """The queries and, if it holds their gates, their projection."""
    weights, gain, bias = (call.q, call.k, call.v), call.attn_norm, call.attn_norm_bias
    normed = Projection(call, tiles, call.hidden, *weights, gain=gain, bias=bias)
    q, k, v = normed.each(torch.float32)
    pages, page_size, kv_heads, head_dim = call.key_cache.shape
    q_stride = head_dim * (1 + call.q_gated)
    tokens, heads, lanes = len(q), q.shape[1] // q_stride, _lanes(head_dim)
    query = call.hidden.new_empty(tokens, heads, head_dim)
    block = min(next_power_of_2(heads), tiles.row_elements // lanes)
    rope.rope_cache[tokens, 2](
        q, k, v, call.q_norm, call.k_norm, call.cos, call.sin, call.slots, query,
        *_caches(call), pages, page_size, float(call.zero_centered), call.head_eps(),
        heads, kv_heads, q_stride, head_dim, call.cos.shape[1], call.interleaved, block, lanes,
    )  # fmt: skip
    return query, q if call.q_gated else None


def paged_attention(
    call: Operands, tiles: Tiles, query: Tensor, gates: Tensor | None = None
) -> Tensor:
    (tokens, heads, head_dim), (pages, page_size, kv_heads, _) = query.shape, call.key_cache.shape
    (sequences, width), lanes = call.block_table.shape, _lanes(head_dim)
    context = width * page_size if call.mask is None else call.mask.shape[1]
    block = max(min(next_power_of_2(page_size), tiles.key_rows(head_dim)), _LEAST)
    if call.query_starts is None:
        rows = max(next_power_of_2(heads // kv_heads), _LEAST)
        # Lengths stay on the device, so the count of splits goes by what the table could hold.
        chunks = cdiv(min(context, call.window or context), block)
        splits = next_power_of_2(min(cdiv(tiles.programs, tokens * kv_heads), chunks, _MOST_SPLITS))
        grid = tokens, kv_heads, splits
    else:
        rows, splits = tiles.query_rows(head_dim), 1
        grid = tokens // rows + sequences, heads, splits
    out = query.new_empty(tokens, heads * head_dim)
    results: list[Tensor | None] = [out, None, None]
    if splits > 1:
        shapes = ((splits, tokens * heads, last) for last in (head_dim, 1, 1))
        results = [query.new_empty(shape, dtype=torch.float32) for shape in shapes]
    attention.attend[grid](
        query, *_caches(call), call.block_table, call.lengths, call.query_starts, call.mask, gates,
        *results, tokens, sequences, pages, page_size, width, context, call.score_scale(head_dim),
        min(call.window, 2**30), heads, heads // kv_heads, head_dim, rows, block, lanes,
    )  # fmt: skip
    if splits > 1:
        attention.merge[tokens * heads,](gates, *results, out, splits, head_dim, lanes)
    return out


def _output(call: Operands, tiles: Tiles, attended: Tensor) -> Tensor:
    residual = call.hidden if call.residual else None
    return Projection(call, tiles, attended, call.o).linear(torch.float32, residual)


def _mlp(call: Operands, tiles: Tiles, x: Tensor, dtype: torch.dtype) -> Tensor:
    inner = Projection(
        call, tiles, x, call.gate, call.up, gain=call.mlp_norm, bias=call.mlp_norm_bias
    )
    gated = inner.swiglu(torch.float32 if call.down.format.quantizes_inputs else call.dtype())
    return Projection(call, tiles, gated, call.down).linear(dtype, x if call.residual else None)


def output_mlp(call: Operands, tiles: Tiles, attended: Tensor) -> Tensor:
    return _mlp(call, tiles, _output(call, tiles, attended), call.hidden.dtype)


def attention_front(call: Operands, tiles: Tiles) -> Tensor:
    return paged_attention(call, tiles, *qkv_rope_cache(call, tiles))


def attention_block(call: Operands, tiles: Tiles) -> Tensor:
    return _output(call, tiles, attention_front(call, tiles))


def layer(call: Operands, tiles: Tiles) -> Tensor:
    return _mlp(call, tiles, attention_block(call, tiles), call.hidden.dtype)


def delta_output(call: Operands, tiles: Tiles) -> Tensor:
    read = gated_delta.rule(call, tiles, gated_delta.split(call))
    return Projection(call, tiles, read, call.o).linear(torch.float32)


def lm_head(call: Operands, tiles: Tiles) -> Tensor:
    gain, bias = call.final_norm, call.final_norm_bias
    head = Projection(call, tiles, call.hidden, call.head, gain=gain, bias=bias, in_fp32=True)
    return head.linear(torch.float32)


def int8_linear(call: Operands, tiles: Tiles) -> Tensor:
    return Projection(call, tiles, call.hidden, call.linear).linear(call.hidden.dtype)


OPS: dict[str, Callable[[Operands, Tiles], Tensor]] = {
    "decode_layer": layer,
    "prefill_layer": layer,
    "qkv_rope_cache": lambda call, tiles: qkv_rope_cache(call, tiles)[0],
    "paged_attention": lambda call, tiles: paged_attention(call, tiles, call.query),
    "output_mlp": lambda call, tiles: output_mlp(call, tiles, call.attended),
    "attention_front": attention_front,
    "attention_block": attention_block,
    "mlp_block": lambda call, tiles: _mlp(call, tiles, call.hidden, torch.float32),
    "lm_head": lm_head,
    "int8_linear": int8_linear,
    "delta_layer": lambda call, tiles: output_mlp(call, tiles, gated_delta.front(call, tiles)),
    "delta_front": gated_delta.front,
    "delta_inputs": lambda call, tiles: torch.cat(gated_delta.inputs(call, tiles), 1),
    "delta_output": delta_output,
}
