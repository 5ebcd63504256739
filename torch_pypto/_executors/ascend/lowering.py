"""An op's arguments as a PyPTO kernel takes them. Weights and caches are only viewed."""

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_pypto_kernels.spec import (
    CONTEXT_TILE,
    MOST_DEPTH,
    MOST_ELEMENTS,
    QUERY_TILE,
    KernelSpec,
    Parameter,
)
from torch_pypto_kernels.temporaries import temporaries

from ..._ops.contract import Contract, Sizes
from ..._ops.families import gqa
from ..._ops.operands import Operands
from .pypto import package

OPS = tuple(contract.name for contract in gqa.CONTRACTS)

_ROW_BUCKETS = (1, 16, 32, 64, 128)
_HEAD_DIMS = (64, 128)
_MOST_HEADS = 128
_PADDED = ("hidden", "attended", "query", "cos", "sin", "slots")
_DYNAMIC_AXES = {
    "key_cache": {0},
    "value_cache": {0},
    "page": {0},
    "lengths": {0},
    "block_table": {0, 1},
    "mask": {0, 1},
    "query_tiles": {0},
    "positions": {1},
}


def _rows(tokens: int) -> int:
    return next((rows for rows in _ROW_BUCKETS if rows >= tokens), _ROW_BUCKETS[-1])


def padded_shape(shape: list[int]) -> list[int]:
    """The kernels work on whole buckets of tokens, so that few of them serve every batch."""
    tokens, *rest = shape
    return [tokens + -tokens % _rows(tokens), *rest]


def _is_head_major(cache: Tensor) -> bool:
    return not cache.is_contiguous()


def declines(call: Operands) -> str | None:
    """Why the kernels cannot take this call, on any device."""
    tensors = call.tensors()
    dtype = next(iter(tensors.values())).dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return f"the PyPTO kernels take bfloat16 and float16, not {dtype}"
    if "key_cache" in tensors:
        keys, values = call.key_cache, call.value_cache
        head_dim = keys.shape[3]
        if head_dim not in _HEAD_DIMS:
            return f"head_dim is {head_dim}, and the PyPTO kernels take 64 and 128"
        heads = call.query.shape[1] if "query" in tensors else call.q_weight.shape[0] // head_dim
        if heads > _MOST_HEADS:
            return f"there are {heads} heads, and the PyPTO kernels take {_MOST_HEADS}"
        order = (0, 2, 1, 3) if _is_head_major(keys) else (0, 1, 2, 3)
        if not all(cache.permute(order).is_contiguous() for cache in (keys, values)):
            return "key_cache and value_cache must both be dense, by token or by head"
        if keys.numel() > MOST_ELEMENTS:
            return f"key_cache has more than {MOST_ELEMENTS} elements"
    for name, weight in tensors.items():
        if not name.endswith("_weight"):
            continue
        if not weight.is_contiguous():
            return f"{name} is not contiguous"
        if (depth := weight.shape[-1]) % 16 or depth > MOST_DEPTH:
            return f"{name} has {depth} columns, not a multiple of 16 up to {MOST_DEPTH}"
        if weight.numel() > MOST_ELEMENTS:
            return f"{name} has {weight.numel():,} elements, and PyPTO takes {MOST_ELEMENTS:,}"
    return package.problem()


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


def padded(tensor: Tensor, rows: int, value: int = 0) -> Tensor:
    missing = rows - len(tensor)
    return (
        F.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, missing], value=value)
        if missing
        else tensor
    )


def kernel_tensors(call: Operands, out: Tensor) -> dict[str, Tensor]:
    """The kernel's arguments, in order. `out` has the result's `padded_shape`."""
    tensors = call.tensors() | {"out": out}
    for name in _PADDED:
        if name in tensors:
            tensors[name] = padded(tensors[name], len(out), -1 if name == "slots" else 0)
    if "key_cache" in tensors:
        _, page_size, kv_heads, head_dim = call.key_cache.shape
        for name in ("key_cache", "value_cache"):
            if _is_head_major(call.key_cache):
                tensors[name] = tensors[name].transpose(1, 2).view(-1, head_dim)
            else:
                tensors[name] = tensors[name].view(-1, kv_heads * head_dim)
        row = head_dim if call.query_starts is None else out[0].numel()
        if "o_weight" not in tensors:
            tensors["out"] = out.view(-1, row)
        if "query" in tensors:
            tensors["query"] = tensors["query"].reshape(-1, row)
        if "lengths" in tensors:
            tensors["lengths"] = call.lengths[:, None]
            tensors["page"] = tensors["key_cache"].view(-1)[:page_size]
        if "slots" in tensors:
            tensors["slots"] = _cache_rows(tensors["slots"], call.key_cache)
            tensors["cos"], tensors["sin"] = tensors["cos"][:, None], tensors["sin"][:, None]
        if call.query_starts is not None:
            del tensors["query_starts"]
            tensors["query_tiles"] = _query_tiles(call.query_starts, call.lengths)
            capacity = call.block_table.shape[1] * page_size
            tensors["positions"] = torch.arange(capacity, device=out.device).float()[None]
    for name, tensor in tensors.items():
        if name.endswith(("_norm", "_bias", "_scale")):
            tensor = tensor.reshape(1, -1)
        tensors[name] = (tensor.int() if tensor.dtype == torch.int64 else tensor).contiguous()
    return tensors


def parameters(
    tensors: dict[str, Tensor], tokens: int, by_token: Collection[str], axes: Mapping[str, set[int]]
) -> tuple[Parameter, ...]:
    """A family names its own tensors that are padded to the bucket, and its dynamic `axes`."""
    chunked = {0} if tokens > _rows(tokens) else set()
    dynamic = {**_DYNAMIC_AXES, **axes} | dict.fromkeys((*_PADDED, *by_token, "out"), chunked)

    def parameter(name: str, tensor: Tensor) -> Parameter:
        shape = (None if i in dynamic.get(name, ()) else n for i, n in enumerate(tensor.shape))
        return Parameter(name, str(tensor.dtype).removeprefix("torch."), tuple(shape))

    return tuple(parameter(name, tensor) for name, tensor in tensors.items())


def kernel_spec(
    contract: Contract, call: Operands, sizes: Sizes, tensors: dict[str, Tensor]
) -> KernelSpec:
    """Leaves out the sizes of the context and the cache, and the batch's within its bucket."""
    tokens = sizes["tokens"]
    paged = "key_cache" in tensors
    head_major = paged and _is_head_major(call.key_cache)
    return KernelSpec(
        op=contract.name,
        parameters=parameters(tensors, tokens, (), {}),
        rows=_rows(tokens),
        heads=sizes.get("heads", 0),
        kv_heads=sizes.get("kv_heads", 0),
        head_dim=sizes.get("head_dim", 0),
        head_major=head_major,
        whole_tiles=paged and not head_major and sizes["page_size"] % CONTEXT_TILE == 0,
        eps=call.eps,
        qk_eps=call.head_eps(),
        scale=call.score_scale(call.key_cache.shape[3]) if paged else 0.0,
        window=call.window,
        interleaved=call.interleaved,
        residual=call.residual,
    )


def with_temporaries(spec: KernelSpec, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """All that the kernel is launched with."""
    first = next(iter(tensors.values()))
    tokens = len(tensors.get("lengths", first))
    tokens += -tokens % spec.rows
    return tensors | {
        each.name: first.new_empty(each.shape(tokens), dtype=getattr(torch, each.dtype))
        for each in temporaries(spec)
    }
