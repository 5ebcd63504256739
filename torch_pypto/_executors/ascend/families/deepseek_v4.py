"""The arguments of DeepSeek V4's ops as the PyPTO kernels take them."""

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.deepseek_v4.spec import Mixing, V4Spec, head_parts
from torch_pypto_kernels.ascend.selection import SELECTED_CHUNK, selection_width
from torch_pypto_kernels.ascend.spec import CONTEXT_TILE, MOST_DEPTH, MOST_ELEMENTS, KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.families.deepseek_v4 import (
    HYPER_ATTENTION,
    HYPER_MLP_BLOCK,
    HYPER_MOE,
    HYPER_MOE_BLOCK,
    attention,
)
from ...._ops.operands import Compressor, Operands
from ...._ops.paged_rows import capacity, sequence_of_tokens, slots_of
from ...._runtime.shared import STEP_TENSORS
from .. import paged_rows
from ..buckets import padded, padded_count
from . import Parameters, moe

_MIXTURES = HYPER_MOE, HYPER_MOE_BLOCK
_CACHES = HYPER_ATTENTION.written
_BY_REAL_TOKEN = (
    *("lengths", "window_rows", "window_bias", "sequences", "counts", "closed", "state_rows"),
    *("entry_cos", "entry_sin"),
)
# Far apart, so that a growing pool seldom needs a new kernel. `sim` allocates as many rows.
_STATE_BUCKETS = (1 << 14, 1 << 19, 1 << 24)
_MOST_WIDTH = 1024
_MOST_ROWS = 128  # of a tile of tokens, heads or positions

REPLACED = (*STEP_TENSORS, *attention.COMPRESSOR_PAGING.split())
BY_TOKEN = ("streams", "cos", "sin", "slots", "state_slots", *moe.BY_TOKEN)
DYNAMIC_AXES = {
    **{name: {0} for name in (*_CACHES, *_BY_REAL_TOKEN)},
    "entry_rows": {0, 1},
    "positions": {1},
    **moe.DYNAMIC_AXES,
}


def declines(contract: Contract, call: Operands) -> str | None:
    if contract in _MIXTURES and (reason := moe.declines(contract, call)):
        return reason
    tokens, streams, hidden = call.streams.shape
    if hidden % 16:
        return f"a stream is {hidden} wide, which is not a multiple of 16"
    limits = {"sinkhorn_steps": (call.sinkhorn_steps, 32)}  # they are unrolled, in one task
    widest = streams * hidden
    if contract is HYPER_ATTENTION:
        if reason := paged_rows.declines(call):
            return reason
        if (rope_dim := call.cos.shape[1]) % 16:
            return f"cos is {rope_dim} wide, which is not a multiple of 16"
        heads, width = len(call.sinks), len(call.kv_norm)
        groups, widest = heads * width // call.o_down.values.shape[1], max(widest, heads * width)
        if head_parts(heads, width, groups) is None:
            return (
                f"{heads} heads of {width} in {groups} groups do not divide into parts of whole "
                f"heads and groups with at most {MOST_DEPTH:,} elements"
            )
        limits["window"] = call.window, SELECTED_CHUNK
        limits["the number of heads"] = heads, _MOST_ROWS
        limits["a head's width"] = width, _MOST_WIDTH
        if compressor := call.compressor():
            limits["the rate of compression"] = len(compressor.offsets), _MOST_ROWS
        if compressor := call.compressor(of_indexer=True):
            limits["the number of index heads"] = len(call.index_head.values), _MOST_ROWS
            limits["an index head's width"] = len(compressor.norm), _MOST_WIDTH
    limits["the number of tokens"] = tokens, MOST_ELEMENTS // widest // 128 * 128
    for name, (value, most) in limits.items():
        if value > most:
            return f"{name} is {value:,}, and the PyPTO kernels take {most:,}"
    return None


def _signed(sin: Tensor) -> Tensor:
    return torch.stack([-sin[:, ::2], sin[:, 1::2]], 2).flatten(1)


def _window_tensors(call: Operands, sequences: Tensor, rows: int) -> Parameters:
    back = torch.arange(selection_width(call.window), device=sequences.device)
    at = call.lengths[:, None] - 1 - back
    elements = torch.arange(call.cos.shape[1], dtype=torch.int32, device=at.device)
    found = {
        "slots": paged_rows.written_rows(call.slots, call.latent_cache, rows),
        "cos": padded(call.cos, rows),
        "sin": padded(_signed(call.sin), rows),
        "neighbours": (elements + 1 - elements % 2 * 2).expand(_MOST_ROWS, -1),
        "lengths": call.lengths.int()[:, None],
        "window_rows": slots_of(call.latent_cache, call.block_table[sequences], at).int(),
    }
    found["page_zero"] = found["lengths"].new_zeros(1, 8)
    if call.mask is not None:
        found["window_bias"] = paged_rows.bias_at(at, call.lengths, call.mask)
    return found


def _compressor_tensors(
    call: Operands, compressor: Compressor, sequences: Tensor, rows: int
) -> Parameters:
    counts, entry_table, rate = call.counts, call.entry_table, len(compressor.offsets)
    states, entries = compressor.state_cache, compressor.entry_cache
    at = call.state_lengths[:, None] + torch.arange(-2 * rate, 0, device=sequences.device)
    held = slots_of(states, call.state_table[sequences], at).int()
    positions = paged_rows.positions(entries, entry_table)
    found = {
        "sequences": sequences.int()[:, None],
        "counts": counts.int()[:, None],
        "closed": (counts // rate).clamp(0, capacity(entries, entry_table)).int()[:, None],
        "entry_cos": call.entry_cos,
        "entry_sin": _signed(call.entry_sin),
        "state_rows": held,
        "state_slots": paged_rows.written_rows(held[:, -1].where(counts > 0, -1), states, rows),
        "entry_rows": paged_rows.cache_rows(entries, entry_table, positions),
    }
    return found if call.index_entry_cache is None else found | {"positions": positions}


def step_tensors(contract: Contract, call: Operands, tokens: int) -> Parameters:
    """Every row of a cache that these name lies within it, whatever the call's indices."""
    if contract is not HYPER_ATTENTION:
        return moe.step_tensors(contract, call, tokens) if contract in _MIXTURES else {}
    sequences, rows = sequence_of_tokens(call), padded_count(tokens)
    found = _window_tensors(call, sequences, rows)
    if compressor := call.compressor():
        found |= _compressor_tensors(call, compressor, sequences, rows)
    return found


def layer_tensors(contract: Contract, call: Operands, tensors: Parameters) -> Parameters:
    found = {name: tensors[name].flatten(1) for name in ("streams", "out")}
    found |= {"mix_base": call.mix_base[None], "mix_scale": call.mix_scale[None]}
    if contract in _MIXTURES:
        found |= moe.layer_tensors(contract, call, tensors)
    if contract is HYPER_ATTENTION:
        found |= {name: tensors[name].flatten(0, 1) for name in _CACHES if name in tensors}
        found["sinks"] = call.sinks[:, None]
    return found


def spec(contract: Contract, call: Operands, sizes: Sizes, common: KernelSpec) -> V4Spec:
    mixing = Mixing(sizes["streams"], call.mix_eps, call.sinkhorn_steps)
    if contract is not HYPER_ATTENTION:
        routing = moe.routing(call) if contract in (*_MIXTURES, HYPER_MLP_BLOCK) else None
        return V4Spec(**vars(common), mixing=mixing, routing=routing)
    has_indexer = call.index_entry_cache is not None
    state_rows = sizes.get("state_pages", 0) * sizes.get("state_page_size", 0)
    return V4Spec(
        **vars(common),
        mixing=mixing,
        heads=sizes["heads"],
        head_dim=sizes["kv_rank"],
        whole_tiles=has_indexer and sizes["entry_page_size"] % CONTEXT_TILE == 0,
        scale=call.score_scale(sizes["kv_rank"]),
        window=call.window,
        top_k=call.top_k if has_indexer else 0,
        state_rows=next(n for n in _STATE_BUCKETS if n >= state_rows),
    )
