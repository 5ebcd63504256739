"""Replaces CANN's FusedInferAttentionScore, behind the wheel's own schemas.

It is written from the operator's manual page, and asserts what that page demands.
"""

import warnings
from itertools import pairwise

import torch
import torch.nn.functional as F

from . import device

_NAME = "npu_fused_infer_attention_score"
_library = torch.library.Library("npu", "IMPL")
calls = []


def _compute(
    out,
    query,
    key,
    value,
    *,
    block_table,
    actual_seq_lengths_kv,
    num_heads,
    num_key_value_heads,
    block_size,
    scale=1.0,
    input_layout="BSH",
    actual_seq_lengths=None,
    atten_mask=None,
    sparse_mode=0,
):
    assert all(each.is_contiguous() for each in (query, key, value, block_table))
    assert key.dim() == 3 and key.shape == value.shape and key.shape[1] == block_size <= 512
    assert block_table.dtype == torch.int32 and len(block_table) == len(actual_seq_lengths_kv)
    assert block_table.min() >= 0 and block_table.max() < len(key)
    assert max(actual_seq_lengths_kv) <= block_table.shape[1] * block_size
    assert sum(-(-length // block_size) for length in actual_seq_lengths_kv) <= len(key)
    if input_layout == "TND":
        assert query.shape[1] == num_heads and block_size % 128 == 0 and sparse_mode == 3
        assert torch.equal(atten_mask, torch.ones(2048, 2048).triu(1).bool())
        spans = pairwise([0, *actual_seq_lengths])
    else:
        assert (input_layout, query.shape[1], block_size % 16, sparse_mode) == ("BSH", 1, 0, 0)
        whole = (len(query), 1, 1, block_table.shape[1] * block_size)
        assert atten_mask is None or (atten_mask.shape, atten_mask.dtype) == (whole, torch.bool)
        spans = pairwise(range(len(query) + 1))
    width = key.shape[2] // num_key_value_heads
    for row, (span, length) in enumerate(zip(spans, actual_seq_lengths_kv, strict=True)):
        q = query[slice(*span)].view(-1, num_heads, width)
        k, v = (
            cache[block_table[row]].view(-1, num_key_value_heads, width)[:length]
            for cache in (key, value)
        )
        seen = torch.ones(len(q), length, dtype=torch.bool).tril(length - len(q))
        if input_layout == "BSH" and atten_mask is not None:
            seen &= ~atten_mask[row, 0, :, :length]
        heads_first = (each.float().transpose(0, 1)[None] for each in (q, k, v))
        found = F.scaled_dot_product_attention(*heads_first, seen, scale=scale, enable_gqa=True)
        found = found[0].transpose(0, 1).masked_fill(~seen.any(1)[:, None, None], torch.nan)
        out[slice(*span)].view_as(found).copy_(found)


def _into(query, key, value, *, out, workspace=None, **named):
    calls.append({"query": query.data_ptr(), "key": key.data_ptr(), **named})
    tensors, named = device.on_host(((out[0], query, key, value), named))
    device.enqueue(query.device, lambda: _compute(*tensors, **named))
    return tuple(out)


def _attention(query, key, value, **named):
    out = [query.new_empty(query.shape), query.new_empty(1, dtype=torch.float32)]
    return _into(query, key, value, out=out, **named)


def _workspace(query, key, value, **named):
    return query.new_empty(512, dtype=torch.uint8)


def install():
    kernels = {_NAME: _attention, f"{_NAME}.out": _into, f"_{_NAME}_get_max_workspace": _workspace}
    with warnings.catch_warnings(action="ignore"):  # that kernels are being overridden
        for name, kernel in kernels.items():
            _library.impl(name, kernel, "PrivateUse1", allow_override=True)
