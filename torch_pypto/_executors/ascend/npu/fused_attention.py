"""Paged attention by CANN's FusedInferAttentionScore, within the limits that torch_npu documents.

torch_npu checks few of those limits, and CANN does not check block ids.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._ops.operands import Operands
from ...._runtime import replay
from ...._runtime.errors import ExecutorError
from ...._runtime.shared import Shared
from .card import torch_npu

_MOST_PAGE_SIZE = 512
_MOST_GROUP = 64  # query heads for each KV head
_MOST_ROW = 65535  # kv_heads * head_dim
_MOST_TOKENS = 65536
_MOST_DECODE_CONTEXT = 262144
_CAUSAL_MASK_SIZE = 2048
_CAUSAL_FROM_THE_END = 3  # a sparse_mode


class _Arguments(TypedDict, total=False):
    input_layout: str
    actual_seq_lengths: list[int]
    actual_seq_lengths_kv: list[int]
    atten_mask: Tensor
    sparse_mode: int
    block_table: Tensor


class Plan(NamedTuple):
    """A step's paging as the operator takes it."""

    arguments: _Arguments
    blind: Tensor  # bool [tokens, 1]: the token sees nothing


def declines(call: Operands, tokens: int, heads: int) -> str | None:
    """The limits on shapes, apart from those that the PyPTO kernels set lower."""
    _, page_size, kv_heads, head_dim = call.key_cache.shape
    is_prefill = call.query_starts is not None
    step = 128 if is_prefill else 16
    if not call.key_cache.is_contiguous():
        return "CANN's attention takes pages that are contiguous by token, as a PagedCache's are"
    if page_size % step or page_size > _MOST_PAGE_SIZE:
        return (
            f"pages hold {page_size} tokens, and in a {'prefill' if is_prefill else 'decode step'} "
            f"CANN's attention takes a multiple of {step} up to {_MOST_PAGE_SIZE}"
        )
    for what, size, most in (
        ("query heads for each KV head", heads // kv_heads, _MOST_GROUP),
        ("key features", kv_heads * head_dim, _MOST_ROW),
        ("tokens", tokens, _MOST_TOKENS),
    ):
        if size > most:
            return f"there are {size} {what}, and CANN's attention takes {most}"
    if is_prefill and (call.mask is not None or call.window):
        return "in a prefill CANN's attention takes neither a mask nor a window"
    return None


def _checked(contexts: list[int], pages: int, page_size: int) -> list[int]:
    if sum(-(-context // page_size) for context in contexts) > pages:
        raise ExecutorError(
            "CANN's attention needs a pool with as many pages as all the sequences read, and "
            "these share pages: give the PagedCache a larger max_pages"
        )
    return contexts


def _on_host(known: Tensor | None, tensor: Tensor) -> Tensor:
    """Unless the host has the values already, this waits for the device."""
    return tensor.cpu() if known is None else known


def _decode_contexts(capacity: int, pages: int, page_size: int, lengths: Tensor) -> list[int]:
    contexts = lengths.clamp(0, capacity).tolist()
    if max(contexts) > _MOST_DECODE_CONTEXT:
        raise ExecutorError(f"CANN's attention takes contexts up to {_MOST_DECODE_CONTEXT} tokens")
    return _checked(contexts, pages, page_size)


def _capacity(call: Operands) -> int:
    """The longest context that the call can show."""
    capacity = call.block_table.shape[1] * call.key_cache.shape[1]
    return capacity if call.mask is None else min(capacity, call.mask.shape[1])


def _hidden(call: Operands, only_hides: bool) -> Tensor:
    """bool [tokens, the table's whole context]"""
    context = call.block_table.shape[1] * call.key_cache.shape[1]
    distance = call.lengths[:, None] - torch.arange(context, device=call.lengths.device)
    hidden = (distance <= 0) | (distance > call.window) if call.window else distance <= 0
    if (mask := call.mask) is None:
        return hidden
    if not only_hides and not ((mask == 0) | (mask == -torch.inf)).all():
        raise ExecutorError("CANN's attention takes a mask of 0 and -inf only")
    return hidden | (F.pad(mask, (0, context - mask.shape[1]), value=-torch.inf) != 0)


def _decode_plan(call: Operands, shared: Shared, contexts: list[int]) -> Plan:
    # One token of each sequence is the same memory in TND and BSH. Only BSH takes a mask.
    arguments: _Arguments = {"input_layout": "BSH", "actual_seq_lengths_kv": contexts}
    if call.mask is None and not call.window:
        return Plan(arguments, call.lengths[:, None] <= 0)
    hidden = _hidden(call, shared.mask_only_hides)
    return Plan(arguments | {"atten_mask": hidden[:, None, None]}, hidden.all(1, keepdim=True))


@cache
def _causal_mask(device: torch.device) -> Tensor:
    return torch.ones(_CAUSAL_MASK_SIZE, _CAUSAL_MASK_SIZE, dtype=torch.bool).triu(1).to(device)


def _prefill_contexts(
    capacity: int, pages: int, page_size: int, starts: list[int], known: Tensor
) -> list[int]:
    lengths = known.tolist()
    runs = [lengths[start:stop] for start, stop in pairwise(starts)]
    is_causal = all(run and run[0] > 0 and run == [*range(run[0], run[-1] + 1)] for run in runs)
    if not is_causal or (starts[0], starts[-1]) != (0, len(lengths)):
        raise ExecutorError("in a prefill CANN's attention takes causal sequences with no padding")
    if max(lengths) > capacity:
        raise ExecutorError("lengths has a context that is longer than block_table shows")
    return _checked([run[-1] for run in runs], pages, page_size)


def _prefill_plan(call: Operands, starts: list[int], contexts: list[int]) -> Plan:
    arguments: _Arguments = {
        "input_layout": "TND",
        "actual_seq_lengths": starts[1:],
        "actual_seq_lengths_kv": contexts,
        "atten_mask": _causal_mask(call.lengths.device),
        "sparse_mode": _CAUSAL_FROM_THE_END,
    }
    return Plan(arguments, call.lengths[:, None] <= 0)


def _update(
    lengths: Tensor, contexts_of: Callable[[Tensor], list[int]], graph: Any, known: Tensor | None
) -> None:
    """The operator takes its lengths from the host, so a replay would repeat the captured ones."""
    contexts = contexts_of(_on_host(known, lengths))
    mode = graph.graph_dispatch_mode
    # There torch_npu leaves out the graph's wait for an update, and says nothing.
    if not all(record.event.npu_event for record in mode.graph_dispatch_records):
        raise ExecutorError("this CANN has no aclrtValueWait, which updating its attention needs")
    # Or the update could overtake the replay before this one.
    mode.update_stream.wait_stream(torch_npu().npu.current_stream())
    mode.update_capture_record([{"actual_seq_lengths_kv": contexts}])


def plan(call: Operands, shared: Shared) -> Plan:
    """Raises ExecutorError where the step's values are beyond the operator's limits."""
    pages, page_size = call.key_cache.shape[:2]

    def make() -> Plan:
        capture = replay.capturing()
        if capture is None and torch_npu().npu.is_current_stream_capturing():
            raise ExecutorError("a graph of your own would freeze the lengths of CANN's attention")
        limits = _capacity(call), pages, page_size
        lengths = _on_host(shared.lengths, call.lengths)
        if call.query_starts is None:
            contexts_of = partial(_decode_contexts, *limits)
            made = _decode_plan(call, shared, contexts_of(lengths))
        else:
            starts = _on_host(shared.query_starts, call.query_starts).tolist()
            contexts_of = partial(_prefill_contexts, *limits, starts)
            made = _prefill_plan(call, starts, contexts_of(lengths))
        made.arguments["block_table"] = call.block_table.clamp(0, pages - 1).int().contiguous()
        if capture is not None:
            capture.refresh = partial(_update, call.lengths, contexts_of)
        return made

    return shared.once(("cann", pages, page_size, call.window), make)


def attend(call: Operands, query: Tensor, paging: Plan) -> Tensor:
    """query: [tokens, heads, head_dim] -> [tokens, heads * head_dim]"""
    tokens, heads, _ = query.shape
    query = query.contiguous()
    operator = partial(
        torch_npu().npu_fused_infer_attention_score,
        query if paging.arguments["input_layout"] == "TND" else query.view(tokens, 1, -1),
        call.key_cache.flatten(2),
        call.value_cache.flatten(2),
        num_heads=heads,
        num_key_value_heads=call.key_cache.shape[2],
        block_size=call.key_cache.shape[1],
        scale=call.score_scale(call.key_cache.shape[3]),
        **paging.arguments,
    )
    if (capture := replay.capturing()) is None:
        out, _ = operator()
    else:
        # `auto_dispatch_capture` would not see this call, which is inside an op of ours.
        with capture.graph.graph_dispatch_mode:
            out, _ = operator()
    return out.view(tokens, -1).masked_fill_(paging.blind, 0)  # CANN leaves such rows undefined
