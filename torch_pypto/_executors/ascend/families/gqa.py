"""The arguments of a decoder layer's ops as the PyPTO kernels take them."""

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.gqa.spec import GqaSpec, bundle_of
from torch_pypto_kernels.ascend.spec import CONTEXT_TILE, MOST_ELEMENTS, QUERY_TILE, KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.families.gqa import (
    ATTENTION_BLOCK,
    ATTENTION_FRONT,
    DECODE_LAYER,
    PAGED_ATTENTION,
    PREFILL_LAYER,
    QKV_ROPE_CACHE,
)
from ...._ops.operands import Operands
from ...._ops.paged_rows import sequence_of_tokens
from ..buckets import padded, padded_count
from . import Parameters

REPLACED = ("query_starts",)
BY_TOKEN = ("hidden", "attended", "query", "cos", "sin", "slots", "spread")
DYNAMIC_AXES = {
    "key_cache": {0},
    "value_cache": {0},
    "page": {0},
    "lengths": {0},
    "block_table": {0, 1},
    "mask": {0, 1},
    "query_tiles": {0},
    "positions": {1},
}

_WRITING = (DECODE_LAYER, PREFILL_LAYER, ATTENTION_BLOCK, ATTENTION_FRONT, QKV_ROPE_CACHE)
_ATTENDING = (DECODE_LAYER, PREFILL_LAYER, ATTENTION_BLOCK, ATTENTION_FRONT, PAGED_ATTENTION)
_PAGED = {*_WRITING, *_ATTENDING}
_HEAD_DIMS = (64, 128, 256)
_MOST_HEADS = 128
_FEW_TOKENS = 9  # for each sequence, as in a check of eight drafts


def _is_head_major(cache: Tensor) -> bool:
    return not cache.is_contiguous()


def _takes_tiles(call: Operands) -> bool:
    """A tile of queries costs as much however empty it is, so a few tokens attend one by one."""
    return call.query_starts is not None and len(call.first()) > _FEW_TOKENS * len(call.block_table)


def _heads(contract: Contract, call: Operands) -> int:
    if contract is PAGED_ATTENTION:
        return call.query.shape[1]
    return len(call.q.values) // call.key_cache.shape[3] // (1 + call.q_gated)


def declines(contract: Contract, call: Operands) -> str | None:
    if contract not in _PAGED:
        return None
    keys, values = call.key_cache, call.value_cache
    if (head_dim := keys.shape[3]) not in _HEAD_DIMS:
        return f"head_dim is {head_dim}, and the PyPTO kernels take 64, 128 and 256"
    if contract is not PAGED_ATTENTION and (rope_dim := call.cos.shape[1]) % 16:
        return f"cos is {rope_dim} wide, which is not a multiple of 16"
    if (heads := _heads(contract, call)) > _MOST_HEADS:
        return f"there are {heads} heads, and the PyPTO kernels take {_MOST_HEADS}"
    order = (0, 2, 1, 3) if _is_head_major(keys) else (0, 1, 2, 3)
    if not all(cache.permute(order).is_contiguous() for cache in (keys, values)):
        return "key_cache and value_cache must both be contiguous, by token or by head"
    if keys.numel() > MOST_ELEMENTS:
        return f"key_cache has more than {MOST_ELEMENTS} elements"
    return None


def _cache_rows(slots: Tensor, cache: Tensor) -> Tensor:
    """Each slot's rows in the cache's two-dimensional view: negative for a slot outside it."""
    pages, page_size, kv_heads, _ = cache.shape
    slots = slots.where(slots < pages * page_size, -1)[:, None]
    if not _is_head_major(cache):
        return slots
    heads = torch.arange(kv_heads, device=slots.device, dtype=slots.dtype)
    return (slots // page_size * kv_heads + heads) * page_size + slots % page_size


def _query_tiles(query_starts: Tensor, lengths: Tensor) -> Tensor:
    """Cuts each sequence's tokens into tiles, with no sync. Tiles that are left over are empty."""
    tokens, sequences = len(lengths), len(query_starts) - 1
    starts = query_starts.long().clamp(0, tokens)
    counts = (starts.diff().clamp(min=0) + QUERY_TILE - 1) // QUERY_TILE
    ends = counts.cumsum(0)
    tile = torch.arange(tokens // QUERY_TILE + sequences, device=starts.device)
    sequence = (tile[:, None] >= ends).sum(1).clamp(max=sequences - 1)
    first = starts[sequence] + (tile - (ends - counts)[sequence]) * QUERY_TILE
    live = (starts[sequence + 1] - first).clamp(0, QUERY_TILE)
    within = torch.arange(QUERY_TILE, device=starts.device).minimum(live[:, None] - 1)
    seen = lengths[(first[:, None] + within).clamp(0, tokens - 1)]
    return torch.stack([sequence, first, live, seen.amin(1), seen.amax(1)], 1)


def step_tensors(contract: Contract, call: Operands, tokens: int) -> Parameters:
    found, rows = {}, padded_count(tokens)
    if contract in _WRITING:
        found["cos"], found["sin"] = (padded(x, rows)[:, None] for x in (call.cos, call.sin))
        found["slots"] = _cache_rows(padded(call.slots, rows, -1), call.key_cache)
    if contract not in _ATTENDING:
        return found
    page_size = call.key_cache.shape[1]
    found |= {"block_table": call.block_table, "lengths": call.lengths[:, None]}
    found |= {} if call.mask is None else {"mask": call.mask}
    found["page"] = call.key_cache.as_strided([page_size], [1])
    if call.query_starts is not None:
        if _takes_tiles(call):
            capacity = call.block_table.shape[1] * page_size
            found["query_tiles"] = _query_tiles(call.query_starts, call.lengths)
            found["positions"] = torch.arange(capacity, device=call.lengths.device).float()[None]
            return found
        found["block_table"] = call.block_table[sequence_of_tokens(call)]
    heads, (_, _, kv_heads, head_dim) = _heads(contract, call), call.key_cache.shape
    if (bundle := bundle_of(heads, kv_heads, head_dim, _is_head_major(call.key_cache))) > 1:
        # Each layer writes the same places of it.
        found["spread"] = call.key_cache.new_zeros([rows * heads, bundle * head_dim])
    return found


def layer_tensors(contract: Contract, call: Operands, tensors: Parameters) -> Parameters:
    if contract not in _PAGED:
        return {}
    found, (_, _, kv_heads, head_dim) = {}, call.key_cache.shape
    for name in ("key_cache", "value_cache"):
        if _is_head_major(call.key_cache):
            found[name] = tensors[name].transpose(1, 2).view(-1, head_dim)
        else:
            found[name] = tensors[name].view(-1, kv_heads * head_dim)
    # Queries and attention's result have a row for each head, or in tiles for each token.
    out = tensors["out"]
    row = out[0].numel() if _takes_tiles(call) else head_dim
    if contract in (QKV_ROPE_CACHE, PAGED_ATTENTION, ATTENTION_FRONT):
        found["out"] = out.view(-1, row)
    if contract is PAGED_ATTENTION:
        found["query"] = tensors["query"].reshape(-1, row)
    return found


def spec(contract: Contract, call: Operands, sizes: Sizes, common: KernelSpec) -> GqaSpec:
    if contract not in _PAGED:
        return GqaSpec(**vars(common), has_final_norm=call.final_norm is not None)
    head_major = _is_head_major(call.key_cache)
    return GqaSpec(
        **vars(common),
        heads=sizes["heads"],
        kv_heads=sizes["kv_heads"],
        head_dim=sizes["head_dim"],
        head_major=head_major,
        whole_tiles=not head_major and sizes["page_size"] % CONTEXT_TILE == 0,
        scale=call.score_scale(sizes["head_dim"]),
        window=call.window,
        prefill=_takes_tiles(call),
        qk_eps=call.head_eps(),
        interleaved=call.interleaved,
        q_gated=call.q_gated,
    )
