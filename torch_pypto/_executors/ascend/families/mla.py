"""The arguments of latent attention's ops as the PyPTO kernels take them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_pypto_kernels.spec import CONTEXT_TILE, MOST_DEPTH, MOST_ELEMENTS, KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.families import mla
from ...._ops.operands import Operands
from ...._ops.paged_rows import sequence_of_tokens
from ...._runtime.shared import STEP_TENSORS, Shared
from .. import lowering, paged_rows

OPS = tuple(contract.name for contract in mla.CONTRACTS)

_CACHES = ("latent_cache", "rope_cache", "index_cache")
_CHOICES = ("selected", "index_slots", "index_lengths", "index_mask", "index_positions")
_BY_POSITION = ("cache_rows", "latent_rows", "latent_bias", "index_mask", "index_positions")
_DYNAMIC_AXES = {
    **{
        name: {0}
        for name in (*_CACHES, "sequences", "index_lengths", "selected_rows", "selected_bias")
    },
    **{name: {0, 1} for name in _BY_POSITION},
}
_MOST_HEADS = 128
_MOST_WIDTH = 1024


def _cache(call: Operands) -> Tensor:
    """All have the same pages."""
    return next(tensor for name, tensor in call.tensors().items() if name in _CACHES)


def declines(call: Operands) -> str | None:
    if reason := lowering.declines(call) or paged_rows.declines(call):
        return reason
    tensors = call.tensors()
    widths = {name: tensors[name].shape[-1] for name in (*_CACHES, "cos") if name in tensors}
    counts = {}
    if "index_cache" in tensors:
        counts["index heads"] = len(tensors["index_head_weight"])
    if "latent_cache" in tensors:
        heads = call.query.shape[1] if "query" in tensors else call.heads
        head_dim = call.query.shape[2] if "query" in tensors else len(call.q_up_weight) // heads
        counts["heads"], widths["a query head"] = heads, head_dim
        if heads * head_dim > MOST_DEPTH:
            return f"a query has {heads * head_dim:,} elements, and PyPTO takes {MOST_DEPTH:,}"
        if "kv_up_weight" in tensors:
            widths["a head of kv_up_weight"] = len(call.kv_up_weight) // heads
        tokens = lowering.padded_shape([len(next(iter(tensors.values())))])[0]
        if tokens > (most := MOST_ELEMENTS // heads // max(widths.values())):
            return f"the PyPTO kernels take {most - most % 128:,} tokens a call at these widths"
    for name, width in widths.items():
        if width % 16 or width > _MOST_WIDTH:
            return f"{name} is {width} wide, not a multiple of 16 up to {_MOST_WIDTH}"
    for name, count in counts.items():
        if count > _MOST_HEADS:
            return f"there are {count} {name}, and the PyPTO kernels take {_MOST_HEADS}"
    return None


def _is_dense(call: Operands) -> bool:
    return call.index_cache is None and call.selected is None


def _step_tensors(call: Operands, tokens: int) -> dict[str, Tensor]:
    found, cache = {}, _cache(call)
    if "slots" in vars(call):
        found["slots"] = paged_rows.written_rows(call.slots, cache, tokens)
        for name in ("cos", "sin"):
            found[name] = lowering.padded(getattr(call, name), tokens)[:, None].contiguous()
    if "lengths" not in vars(call):
        return found
    found["lengths"] = call.lengths.int()[:, None].contiguous()
    found["sequences"] = sequence_of_tokens(call).int()[:, None]
    if _is_dense(call):
        found["block_table"] = call.block_table.int().contiguous()
        return found if call.mask is None else found | {"mask": call.mask.contiguous()}
    found["page_zero"] = found["lengths"].new_zeros(1, 8)
    if call.index_cache is not None:
        found["positions"] = paged_rows.positions(cache, call.block_table)
        found["cache_rows"] = paged_rows.cache_rows(cache, call.block_table, found["positions"])
    return found


def _index_tensors(call: Operands, step: dict[str, Tensor], tokens: int) -> dict[str, Tensor]:
    found, cache, at = {}, _cache(call), step["positions"]
    context = at.shape[1]
    if call.index_slots is not None:
        found["index_slots"] = paged_rows.written_rows(call.index_slots, cache, tokens)
    if call.index_lengths is not None:
        found["index_lengths"] = call.index_lengths.int()[:, None].contiguous()
    if call.index_mask is not None:
        found["index_mask"] = paged_rows.widened(call.index_mask, context, -torch.inf)
    if call.index_positions is not None:
        at = call.index_positions[:, at[0].clamp(max=call.index_positions.shape[1] - 1)].int()
    at = at.expand(len(call.block_table), -1)
    if "latent_cache" not in vars(call):
        return found | {"index_positions": at.contiguous()}
    if call.index_positions is not None:
        found["latent_rows"] = paged_rows.cache_rows(cache, call.block_table, at)
    if any(x is not None for x in (call.index_positions, call.index_lengths, call.mask)):
        found["latent_bias"] = paged_rows.bias_at(
            at[step["sequences"][:, 0]], call.lengths, call.mask
        )
    return found


def kernel_tensors(call: Operands, out: Tensor, shared: Shared | None = None) -> dict[str, Tensor]:
    cache = _cache(call)
    own = {n: value for n, value in vars(call).items() if n not in (*STEP_TENSORS, *_CHOICES)}
    tensors = lowering.kernel_tensors(Operands(**own), out)
    for name in {*_CACHES} & tensors.keys():
        tensors[name] = tensors[name].flatten(0, 1)
    form = __name__, tuple(call.tensors()), cache.shape[:2]
    tensors |= (step := (shared or Shared()).once(form, lambda: _step_tensors(call, len(out))))
    if "block_table" in step:
        tensors["page"] = cache.view(-1)[: cache.shape[1]]
    if call.index_cache is not None:
        tensors |= _index_tensors(call, step, len(out))
    if call.selected is not None:
        table = call.block_table[step["sequences"][:, 0]]
        rows, first = (
            paged_rows.cache_rows(cache, table, at)
            for at in (call.selected, step["page_zero"][:, :1])
        )
        bias = paged_rows.bias_at(call.selected, call.lengths, call.mask)
        tensors["selected_rows"], tensors["selected_bias"] = paged_rows.selection(rows, bias, first)
    return tensors


def kernel_spec(
    contract: Contract, call: Operands, sizes: Sizes, tensors: dict[str, Tensor]
) -> KernelSpec:
    spec = lowering.kernel_spec(contract, call, sizes, tensors)
    attends = "kv_up_weight" in tensors
    return replace(
        spec,
        parameters=lowering.parameters(tensors, sizes["tokens"], ("index_slots",), _DYNAMIC_AXES),
        whole_tiles=sizes["page_size"] % CONTEXT_TILE == 0,
        scale=(spec.head_dim**-0.5 if call.scale is None else call.scale) if attends else 0.0,
        deinterleave=call.deinterleave,
        top_k=0 if call.index_cache is None else call.top_k,
        index_eps=call.index_eps,
    )
