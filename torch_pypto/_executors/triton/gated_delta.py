"""The launches of Gated DeltaNet, up to its output projection."""

import torch
from torch import Tensor
from torch_pypto_kernels.triton import gated_delta as kernels
from triton import cdiv, next_power_of_2

from ..._ops.operands import Operands
from .projecting import Projection
from .tiles import Tiles


def inputs(call: Operands, tiles: Tiles) -> list[Tensor]:
    """The results of the projections that are given, in the order of `projected`."""
    weights = filter(None, (call.in_qkv, call.in_z, call.in_b, call.in_a))
    normed = Projection(
        call, tiles, call.hidden, *weights, gain=call.attn_norm, factors=call.token_mask
    )
    return normed.each(call.dtype())


def split(call: Operands) -> list[Tensor]:
    """`projected` as `inputs` gives it."""
    _, heads, _, value_dim = call.recurrent_cache.shape
    channels, values = len(call.conv_kernel), heads * value_dim
    widths = [channels + values, 2 * heads] if call.packed else [channels, values, heads, heads]
    return [*call.projected.split(widths, 1)]


def rule(call: Operands, tiles: Tiles, projected: list[Tensor]) -> Tensor:
    """The convolution, the delta rule and the gated norm."""
    slots, heads, key_dim, value_dim = call.recurrent_cache.shape
    (sequences, kept), channels = call.states_to.shape, len(call.conv_kernel)
    key_heads = (channels - heads * value_dim) // (2 * key_dim)
    wide, tokens, group = projected[0], len(projected[0]), heads // key_heads
    gates = [x.unflatten(1, (key_heads, -1)) for x in projected[0 if call.packed else 1 :]]
    if call.packed:
        gates = [gates[0][..., -group * value_dim :], *gates[1].chunk(2, 2)]
    z, b, a = ((x, *x.stride()[:2]) for x in gates)
    walk = call.query_starts, call.states_from, call.states_to, tokens, slots, kept
    shape = key_heads, group, key_dim, value_dim
    rows, lanes = next_power_of_2(key_dim), next_power_of_2(value_dim)

    mixed = wide.new_empty(tokens, channels, dtype=torch.float32)
    kernels.convolve[sequences, 2 * key_heads + heads](
        wide, wide.stride(0), call.conv_kernel, call.conv_cache, *call.conv_cache.stride()[:2],
        mixed, *walk, *shape, call.packed, max(rows, lanes),
    )  # fmt: skip
    read = mixed.new_empty(tokens, heads * value_dim)
    columns = tiles.state_columns(key_dim, value_dim)
    kernels.delta_rule[sequences, heads, cdiv(value_dim, columns)](
        mixed, *b, *a, call.a_log, call.dt_bias,
        call.recurrent_cache, *call.recurrent_cache.stride()[:3],
        read, key_dim**-0.5, *walk, *shape, rows, columns,
    )  # fmt: skip
    out, block = (
        wide.new_empty(read.shape),
        min(next_power_of_2(key_heads), tiles.row_elements // lanes),
    )
    kernels.gated_norm[tokens, group](
        read, *z, call.gated_norm, out, call.head_eps(), key_heads, group, value_dim, block, lanes
    )
    return out


def front(call: Operands, tiles: Tiles) -> Tensor:
    return rule(call, tiles, inputs(call, tiles))
