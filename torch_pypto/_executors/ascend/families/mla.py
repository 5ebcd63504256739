"""The arguments of latent attention's ops as the PyPTO kernels take them."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from torch_pypto_kernels.ascend.mla.spec import MlaSpec
from torch_pypto_kernels.ascend.spec import CONTEXT_TILE, MOST_DEPTH, MOST_ELEMENTS, KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.families.mla import LATENT_ATTENTION, LIGHTNING_INDEXER, MLA_PROLOG
from ...._ops.operands import Operands
from ...._ops.paged_rows import sequence_of_tokens
from ...._runtime.shared import STEP_TENSORS
from .. import paged_rows
from ..buckets import padded, padded_count
from . import Parameters

_CACHES = ("latent_cache", "rope_cache", "index_cache")
_CHOICES = ("selected", "index_slots", "index_lengths", "index_mask", "index_positions")
_BY_REAL_TOKEN = ("lengths", "sequences", "index_lengths", "selected_rows", "selected_bias")
_BY_POSITION = ("mask", "cache_rows", "latent_rows", "latent_bias", "index_mask", "index_positions")
_MOST_HEADS = 128
_MOST_WIDTH = 1024

REPLACED = (*STEP_TENSORS, *_CHOICES)
BY_TOKEN = ("hidden", "query", "cos", "sin", "slots", "index_slots")
DYNAMIC_AXES = {
    **{name: {0} for name in (*_CACHES, *_BY_REAL_TOKEN, "page")},
    **{name: {0, 1} for name in (*_BY_POSITION, "block_table")},
    "positions": {1},
}
# A step's latest `selected` and what was made of it, by one of the step's own tensors. Several
# layers in a row may be given the same.
_selections = WeakTensorKeyDictionary()


def _cache(call: Operands) -> Tensor:
    """All have the same pages."""
    return call.latent_cache if call.index_cache is None else call.index_cache


def declines(contract: Contract, call: Operands) -> str | None:
    if reason := paged_rows.declines(call):
        return reason
    tensors = call.tensors()
    widths = {name: tensors[name].shape[-1] for name in (*_CACHES, "cos") if name in tensors}
    counts = {}
    if call.index_cache is not None:
        counts["index heads"] = len(call.index_head.values)
    if contract is not LIGHTNING_INDEXER:
        if contract is LATENT_ATTENTION:
            _, heads, head_dim = call.query.shape
        else:
            heads, head_dim = call.heads, len(call.q_up.values) // call.heads
        counts["heads"], widths["a query head"] = heads, head_dim
        if heads * head_dim > MOST_DEPTH:
            return f"a query has {heads * head_dim:,} elements, and PyPTO takes {MOST_DEPTH:,}"
        if contract is not MLA_PROLOG:
            widths["a head of kv_up_weight"] = len(call.kv_up.values) // heads
        tokens = padded_count(len(call.first()))
        if tokens > (most := MOST_ELEMENTS // heads // max(widths.values())):
            return f"the PyPTO kernels take {most - most % 128:,} tokens a call at these widths"
    for name, width in widths.items():
        if width % 16 or width > _MOST_WIDTH:
            return f"{name} is {width} wide, not a multiple of 16 up to {_MOST_WIDTH}"
    for name, count in counts.items():
        if count > _MOST_HEADS:
            return f"there are {count} {name}, and the PyPTO kernels take {_MOST_HEADS}"
    return None


def step_tensors(contract: Contract, call: Operands, tokens: int) -> Parameters:
    found, cache, rows = {}, _cache(call), padded_count(tokens)
    if contract is not LATENT_ATTENTION:
        found["slots"] = paged_rows.written_rows(call.slots, cache, rows)
        found["cos"], found["sin"] = (padded(x, rows)[:, None] for x in (call.cos, call.sin))
    if contract is MLA_PROLOG:
        return found
    found["lengths"] = call.lengths[:, None]
    found["sequences"] = sequence_of_tokens(call)[:, None]
    if call.index_cache is None and call.selected is None:
        found["block_table"] = call.block_table
        found |= {} if call.mask is None else {"mask": call.mask}
        return found | {"page": cache.view(-1)[: cache.shape[1]]}
    found["page_zero"] = call.lengths.new_zeros(1, 8, dtype=torch.int32)
    if call.index_cache is not None:
        found["positions"] = paged_rows.positions(cache, call.block_table)
        found["cache_rows"] = paged_rows.cache_rows(cache, call.block_table, found["positions"])
    return found


def _index_tensors(contract: Contract, call: Operands, step: Parameters) -> Parameters:
    found, cache, at = {}, _cache(call), step["positions"]
    context = at.shape[1]
    if call.index_slots is not None:
        found["index_slots"] = paged_rows.written_rows(call.index_slots, cache, len(step["slots"]))
    if call.index_lengths is not None:
        found["index_lengths"] = call.index_lengths[:, None]
    if call.index_mask is not None:
        found["index_mask"] = paged_rows.widened(call.index_mask, context, -torch.inf)
    if call.index_positions is not None:
        at = call.index_positions[:, at[0].clamp(max=call.index_positions.shape[1] - 1)].int()
    at = at.expand(len(call.block_table), -1)
    if contract is LIGHTNING_INDEXER:
        return found | {"index_positions": at}
    if call.index_positions is not None:
        found["latent_rows"] = paged_rows.cache_rows(cache, call.block_table, at)
    if any(x is not None for x in (call.index_positions, call.index_lengths, call.mask)):
        found["latent_bias"] = paged_rows.bias_at(
            at[step["sequences"][:, 0]], call.lengths, call.mask
        )
    return found


def _selection(call: Operands, selected: Tensor, step: Parameters) -> tuple[Tensor, Tensor]:
    table = call.block_table[step["sequences"][:, 0]]
    rows, first = (
        paged_rows.cache_rows(_cache(call), table, at)
        for at in (selected, step["page_zero"][:, :1])
    )
    return paged_rows.selection(rows, paged_rows.bias_at(selected, call.lengths, call.mask), first)


def layer_tensors(contract: Contract, call: Operands, tensors: Parameters) -> Parameters:
    found = {name: tensors[name].flatten(0, 1) for name in _CACHES if name in tensors}
    if call.index_cache is not None:
        found |= _index_tensors(contract, call, tensors)
    if call.selected is not None:
        known = _selections.get(tensors["page_zero"])
        if known is None or known[0] is not call.selected:
            known = call.selected, _selection(call, call.selected, tensors)
            _selections[tensors["page_zero"]] = known
        found["selected_rows"], found["selected_bias"] = known[1]
    return found


def spec(contract: Contract, call: Operands, sizes: Sizes, common: KernelSpec) -> MlaSpec:
    attends = contract not in (MLA_PROLOG, LIGHTNING_INDEXER)
    return MlaSpec(
        **vars(common),
        heads=sizes.get("heads", 0),
        head_dim=sizes.get("head_dim", 0),
        whole_tiles=sizes["page_size"] % CONTEXT_TILE == 0,
        scale=call.score_scale(sizes["head_dim"]) if attends else 0.0,
        top_k=0 if call.index_cache is None else call.top_k,
        qk_eps=call.head_eps(),
        index_eps=call.index_eps,
        deinterleave=call.deinterleave,
        interleaved=call.interleaved,
        index_deinterleave=call.index_deinterleave,
    )
