"""The arguments of DeepSeek V4's ops as the PyPTO kernels take them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_pypto_kernels.selection import SELECTED_STRETCH, selection_width
from torch_pypto_kernels.spec import CONTEXT_TILE, MOST_ELEMENTS, KernelSpec, Mixing

from ...._ops.contract import Contract, Sizes
from ...._ops.families import deepseek_v4
from ...._ops.families.deepseek_v4 import attention
from ...._ops.operands import Operands
from ...._ops.paged_rows import capacity, sequence_of_tokens, slots_of
from ...._runtime.shared import STEP_TENSORS, Shared
from .. import lowering, paged_rows
from . import moe

OPS = tuple(contract.name for contract in deepseek_v4.CONTRACTS)

_STEP = (*STEP_TENSORS, *attention.COMPRESSOR_PAGING.split())
_CACHES = deepseek_v4.HYPER_ATTENTION.written
_BY_TOKEN = ("streams", "state_slots", *moe.BY_TOKEN)
_BY_REAL_TOKEN = "window_rows window_bias sequences counts closed state_rows entry_cos entry_sin"
_DYNAMIC_AXES = {
    **{name: {0} for name in (*_CACHES, *_BY_REAL_TOKEN.split())},
    "entry_rows": {0, 1},
    **moe.DYNAMIC_AXES,
}
# Far apart, so that a growing pool seldom needs a new kernel. `sim` allocates as many rows.
_STATE_BUCKETS = (1 << 14, 1 << 19, 1 << 24)
_MOST_WIDTH = 1024
_MOST_ROWS = 128  # of a tile of tokens, heads or positions


def _attends(call: Operands) -> bool:
    return "latent_cache" in vars(call)


def _is_mixture(call: Operands) -> bool:
    return "router_weight" in vars(call)


def declines(call: Operands) -> str | None:
    if reason := (moe if _is_mixture(call) else lowering).declines(call):
        return reason
    tokens, streams, hidden = call.streams.shape
    if hidden % 16:
        return f"a stream is {hidden} wide, which is not a multiple of 16"
    limits = {"sinkhorn_steps": (call.sinkhorn_steps, 32)}  # they are unrolled, in one task
    widest = streams * hidden
    if _attends(call):
        if reason := paged_rows.declines(call):
            return reason
        if (rope_dim := call.cos.shape[1]) % 16:
            return f"cos is {rope_dim} wide, which is not a multiple of 16"
        widest = max(widest, len(call.q_up_weight))
        limits["window"] = call.window, SELECTED_STRETCH
        limits["the number of heads"] = len(call.sinks), _MOST_ROWS
        limits["a head's width"] = len(call.kv_norm), _MOST_WIDTH
        if call.pool_offsets is not None:
            limits["the rate of compression"] = len(call.pool_offsets), _MOST_ROWS
        if call.index_head_weight is not None and call.index_pool_norm is not None:
            limits["the number of index heads"] = len(call.index_head_weight), _MOST_ROWS
            limits["an index head's width"] = len(call.index_pool_norm), _MOST_WIDTH
    limits["the number of tokens"] = tokens, MOST_ELEMENTS // widest // 128 * 128
    for name, (value, most) in limits.items():
        if value > most:
            return f"{name} is {value:,}, and the PyPTO kernels take {most:,}"
    return None


def _signed(sin: Tensor) -> Tensor:
    return torch.stack([-sin[:, ::2], sin[:, 1::2]], 2).flatten(1)


def _window_tensors(call: Operands, sequences: Tensor, tokens: int) -> dict[str, Tensor]:
    back = torch.arange(selection_width(call.window), device=sequences.device)
    at = call.lengths[:, None] - 1 - back
    elements = torch.arange(call.cos.shape[1], dtype=torch.int32, device=at.device)
    found = {
        "slots": paged_rows.written_rows(call.slots, call.latent_cache, tokens),
        "cos": lowering.padded(call.cos, tokens),
        "sin": lowering.padded(_signed(call.sin), tokens),
        "neighbours": (elements + 1 - elements % 2 * 2).expand(_MOST_ROWS, -1),
        "lengths": call.lengths.int()[:, None],
        "window_rows": slots_of(call.latent_cache, call.block_table[sequences], at).int(),
    }
    found["page_zero"] = found["lengths"].new_zeros(1, 8)
    if call.mask is not None:
        found["window_bias"] = paged_rows.bias_at(at, call.lengths, call.mask)
    return found


def _pool_tensors(call: Operands, sequences: Tensor, tokens: int) -> dict[str, Tensor]:
    counts, cos, sin, entry_table, table, lengths = (
        getattr(call, name) for name in attention.COMPRESSOR_PAGING.split()
    )
    _, _, offsets, _, states, entries = (
        getattr(call, name) for name in attention.COMPRESSOR.split()
    )
    rate = len(offsets)
    at = lengths[:, None] + torch.arange(-2 * rate, 0, device=sequences.device)
    rows = slots_of(states, table[sequences], at).int()
    positions = paged_rows.positions(entries, entry_table)
    found = {
        "sequences": sequences.int()[:, None],
        "counts": counts.int()[:, None],
        "closed": (counts // rate).clamp(0, capacity(entries, entry_table)).int()[:, None],
        "entry_cos": cos,
        "entry_sin": _signed(sin),
        "state_rows": rows,
        "state_slots": paged_rows.written_rows(rows[:, -1].where(counts > 0, -1), states, tokens),
        "entry_rows": paged_rows.cache_rows(entries, entry_table, positions),
    }
    return found if call.index_entry_cache is None else found | {"positions": positions}


def _step_tensors(call: Operands, tokens: int) -> dict[str, Tensor]:
    """Every row of a cache that these name lies within it, whatever the call's indices."""
    sequences = sequence_of_tokens(call)
    found = _window_tensors(call, sequences, tokens)
    if call.entry_cache is not None:
        found |= _pool_tensors(call, sequences, tokens)
    return {name: tensor.contiguous() for name, tensor in found.items()}


def kernel_tensors(call: Operands, out: Tensor, shared: Shared | None = None) -> dict[str, Tensor]:
    shared = shared or Shared()
    own = {name: value for name, value in vars(call).items() if name not in _STEP}
    tensors = lowering.kernel_tensors(Operands(**own), out.flatten(1))
    tensors["streams"] = lowering.padded(tensors["streams"].flatten(1), len(out))
    tensors["mix_base"] = tensors["mix_base"][None]
    if _is_mixture(call):
        return moe.with_experts(tensors, len(call.streams), shared)
    if not _attends(call):
        return tensors
    caches = {name: tensors[name] for name in _CACHES if name in tensors}
    tensors |= {name: cache.flatten(0, 1) for name, cache in caches.items()}
    tensors["sinks"] = tensors["sinks"][:, None]
    rate = 0 if call.pool_offsets is None else len(call.pool_offsets)
    form = __name__, call.window, rate, *(cache.shape[:2] for cache in caches.values())
    return tensors | shared.once(form, lambda: _step_tensors(call, len(out)))


def kernel_spec(
    contract: Contract, call: Operands, sizes: Sizes, tensors: dict[str, Tensor]
) -> KernelSpec:
    spec = replace(
        lowering.kernel_spec(contract, call, sizes, tensors),
        parameters=lowering.parameters(tensors, sizes["tokens"], _BY_TOKEN, _DYNAMIC_AXES),
        mixing=Mixing(sizes["streams"], call.mix_eps, call.sinkhorn_steps),
        routing=moe.routing(call) if "swiglu_limit" in contract.names else None,
    )
    if not _attends(call):
        return spec
    has_indexer = call.index_entry_cache is not None
    return replace(
        spec,
        scale=sizes["kv_rank"] ** -0.5 if call.scale is None else call.scale,
        state_rows=next(n for n in _STATE_BUCKETS if n >= len(tensors.get("state_cache", ()))),
        top_k=call.top_k if has_indexer else 0,
        whole_tiles=has_indexer and sizes["entry_page_size"] % CONTEXT_TILE == 0,
    )
