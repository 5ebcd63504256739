"""The arguments of Gated DeltaNet's ops as the PyPTO kernels take them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_pypto_kernels.ascend.gated_delta.spec import (
    CARRIED,
    LEVELS,
    SPAN,
    ZEROS,
    DeltaSpec,
    window_block,
)
from torch_pypto_kernels.ascend.spec import MOST_DEPTH, MOST_ELEMENTS, KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.families.gated_delta import DELTA_INPUTS, DELTA_OUTPUT
from ...._ops.operands import Operands
from ..buckets import padded, padded_count
from . import Parameters

REPLACED = ("query_starts", "states_from", "states_to")
BY_TOKEN = ("hidden", "projected", "token_mask")
DYNAMIC_AXES = {name: {0} for name in ("spans", *DELTA_OUTPUT.written, "recurrent_before")}

_MOST_DIM = 128  # of a key or value head, whose state a task holds
_MOST_HEADS = 128
_MOST_TAPS = 8


def _rule_problem(call: Operands) -> str | None:
    _, heads, key_dim, value_dim = call.recurrent_cache.shape
    if any(dim % 16 or dim > _MOST_DIM for dim in (key_dim, value_dim)):
        return (
            f"a head's state is {key_dim} by {value_dim}, and the PyPTO kernels take multiples of "
            f"16 up to {_MOST_DIM}"
        )
    for name in ("conv_cache", "recurrent_cache"):
        if not getattr(call, name).is_contiguous():
            return f"{name} is not contiguous"
    for name, value, most in (
        ("value heads", heads, _MOST_HEADS),
        ("taps", call.conv_kernel.shape[1], _MOST_TAPS),
        ("channels", len(call.conv_kernel), MOST_DEPTH),
        ("elements in conv_cache", call.conv_cache.numel(), MOST_ELEMENTS),
        ("elements in recurrent_cache", call.recurrent_cache.numel(), MOST_ELEMENTS),
    ):
        if value > most:
            return f"there are {value:,} {name}, and the PyPTO kernels take {most:,}"
    return None


def _widest_row(contract: Contract, call: Operands) -> int:
    """Of a token, in any tensor of the kernel."""
    if contract is DELTA_INPUTS:
        return sum(len(weight.values) for weight in call.weights().values())
    channels, taps = call.conv_kernel.shape
    return channels * (2 if call.query_starts is not None else taps + 1)


def declines(contract: Contract, call: Operands) -> str | None:
    if contract is not DELTA_INPUTS and (reason := _rule_problem(call)):
        return reason
    most = MOST_ELEMENTS // _widest_row(contract, call) // 128 * 128
    if (tokens := len(call.first())) > most:
        return f"there are {tokens:,} tokens, and the PyPTO kernels take {most:,}"
    return None


def _spans(query_starts: Tensor, sources: Tensor, targets: Tensor, tokens: int) -> Tensor:
    """Cuts each sequence's tokens into spans, with no sync. Spans that are left over are empty.

    A span ends wherever states are kept, so a sequence's last tokens may be one each.
    """
    sequences, kept = targets.shape
    starts = query_starts.long().clamp(0, tokens)
    lengths = starts.diff().clamp(min=0)
    singles = (lengths - 1).clamp(0, kept - 1)
    whole = (lengths - singles + SPAN - 1) // SPAN
    counts = whole + singles
    ends = counts.cumsum(0)
    span = torch.arange(min(tokens, tokens // SPAN + sequences * kept), device=starts.device)
    own = (span[:, None] >= ends).sum(1).clamp(max=sequences - 1)
    place, length = span - (ends - counts)[own], lengths[own]
    # The last spans are counted back from the sequence's end.
    start, stop = (
        torch.where(n < whole[own], n * SPAN, length + n - counts[own]).minimum(length)
        for n in (place, place + 1)
    )
    left = length - stop
    target = targets[own, left.clamp(max=kept - 1)].where(left < kept, ZEROS)
    source = sources[own].where(place == 0, CARRIED)
    return torch.stack([source, target, starts[own] + start, stop - start], 1)


def _masks(device: torch.device) -> Tensor:
    """In the order of the kernels' `Mask`."""
    column = torch.arange(SPAN, device=device)
    row = column[:, None]
    sizes = 2 ** torch.arange(LEVELS, device=device)[:, None, None]
    apart = row ^ column
    pairs = (column < row) & (apart >= sizes) & (apart < 2 * sizes)
    plain = torch.stack([column <= row, column > row, column < row, column == row])
    return torch.cat([plain, pairs]).flatten(0, 1).float()


def step_tensors(contract: Contract, call: Operands, tokens: int) -> Parameters:
    """A slot that these name lies within the caches, whatever the call's indices."""
    found = {}
    if call.token_mask is not None:
        found["token_mask"] = padded(call.token_mask, padded_count(tokens))[:, None]
    if contract is DELTA_INPUTS:
        return found
    slots, channels, taps = call.conv_cache.shape
    device, block = call.conv_cache.device, window_block(channels, taps)
    order = torch.arange(block * taps, device=device)
    found["orders"] = torch.stack([order.view(n, -1).T.flatten() for n in (block, taps)])
    named = torch.cat([call.states_from.long()[:, None], call.states_to.long()], 1)
    named = named.where((named >= 0) & (named < slots), ZEROS)
    if call.query_starts is None:
        return found | {"spans": named[:, :2]}
    spans = _spans(call.query_starts, named[:, 0], named[:, 1:], tokens)
    return found | {"spans": spans, "masks": _masks(device)}


def layer_tensors(contract: Contract, call: Operands, tensors: Parameters) -> Parameters:
    if contract is DELTA_INPUTS:
        return {}
    found = {name: tensors[name].reshape(1, -1) for name in ("conv_kernel", "a_log", "dt_bias")}
    found["conv_cache"] = call.conv_cache.flatten(1)
    found["recurrent_cache"] = states = call.recurrent_cache.flatten(0, 2)
    return found | ({"recurrent_before": states} if call.query_starts is None else {})


def spec(contract: Contract, call: Operands, sizes: Sizes, common: KernelSpec) -> DeltaSpec:
    if contract is DELTA_INPUTS:
        return DeltaSpec(**vars(common))
    return DeltaSpec(
        **vars(replace(common, residual=contract is not DELTA_OUTPUT)),
        key_heads=sizes["key_heads"],
        value_heads=sizes["value_heads"],
        key_dim=sizes["key_dim"],
        value_dim=sizes["value_dim"],
        taps=sizes["taps"],
        packed=call.packed,
        prefill=call.query_starts is not None,
        head_eps=call.head_eps(),
    )
