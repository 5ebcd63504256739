"""Gated DeltaNet: a short causal convolution, then the gated delta rule. Qwen3.5 and Qwen3-Next.

A token's `projected` row is the outputs of `in_qkv`, `in_z`, `in_b` and `in_a`, side by side. When
`packed`, there are only `in_qkv` and `in_b`. For each key head in turn, the first holds its query,
its key, its value heads' values and their `z`, and the second their `b` and their `a`.

A sequence starts from the states in its slot of `states_from`, or from zeros if that is -1. Column
`j` of `states_to` gets the states as they were `j` tokens before its end, unless that is -1 or the
sequence has no more than `j` tokens. It may write the slot that it reads, and none of another's.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters import ADAPTERS
from ..checks import given_together, require
from ..contract import Contract
from ..operands import Kind, Operands, Spec
from ..reference import model_norm, project, rms_norm
from .gqa import output_mlp

LENGTH_EPS = 1e-6  # under the root of a query's or key's length
MOST_KEPT = 64


def _inputs(call: Operands) -> Tensor:
    normed = model_norm(call, call.hidden, call.attn_norm, call.eps)
    if call.token_mask is not None:
        normed = normed * call.token_mask[:, None]
    weights = filter(None, (call.in_qkv, call.in_z, call.in_b, call.in_a))
    return torch.cat([project(call, weight, normed) for weight in weights], 1).to(call.dtype())


def _parts(call: Operands, projected: Tensor) -> tuple[Tensor, ...]:
    """What is convolved, which is queries, keys and values; then z, b and a."""
    _, heads, key_dim, value_dim = call.recurrent_cache.shape
    channels, values = len(call.conv_kernel), heads * value_dim
    if not call.packed:
        return projected.split([channels, values, heads, heads], 1)
    key_heads = (channels - values) // (2 * key_dim)
    wide, narrow = (x.unflatten(1, (key_heads, -1)) for x in projected.split(channels + values, 1))
    split = wide.split([key_dim, key_dim, values // key_heads, values // key_heads], 2)
    q, k, v, z, b, a = (x.flatten(1) for x in (*split, *narrow.chunk(2, 2)))
    return torch.cat([q, k, v], 1), z, b, a


def _step(
    call: Operands, window: Tensor, state: Tensor, b: Tensor, a: Tensor
) -> tuple[Tensor, Tensor]:
    """Of one token: the new state, and what its query reads there.

    window: [channels, taps], which ends in this token; state: [value_heads, key_dim, value_dim]
    """
    heads, key_dim, value_dim = state.shape
    mixed, value = F.silu((window * call.conv_kernel).sum(1)).tensor_split([-heads * value_dim])
    both = mixed.view(2, -1, 1, key_dim)
    both = both * (both.square().sum(-1, keepdim=True) + LENGTH_EPS).rsqrt()
    query, key = both.repeat_interleave(heads // both.shape[1], 1)
    decay = (-call.a_log.float().exp() * F.softplus(a + call.dt_bias)).exp()
    state = state * decay[:, None, None]
    correction = (value.view(heads, 1, value_dim) - key @ state) * b.sigmoid()[:, None, None]
    state = state + key.mT * correction
    return state, (query @ state)[:, 0] * key_dim**-0.5


def _delta_rule(call: Operands, projected: Tensor) -> Tensor:
    convolved, z, b, a = _parts(call, projected.float())
    caches, tokens = (call.conv_cache, call.recurrent_cache), len(projected)
    read = z.new_zeros(tokens, *call.a_log.shape, len(call.gated_norm))
    starts = range(tokens + 1) if call.query_starts is None else call.query_starts.tolist()
    slots = zip(call.states_from.tolist(), call.states_to.tolist(), pairwise(starts), strict=True)
    for source, targets, (start, stop) in slots:
        is_new = not 0 <= source < len(call.conv_cache)
        window, state = (z.new_zeros(x.shape[1:]) if is_new else x[source].float() for x in caches)
        for token in range(max(start, 0), min(stop, tokens)):
            window = torch.cat([window[:, 1:], convolved[token, :, None]], 1)
            state, read[token] = _step(call, window, state, b[token], a[token])
            left = stop - 1 - token
            if left < len(targets) and 0 <= targets[left] < len(call.conv_cache):
                call.conv_cache[targets[left]], call.recurrent_cache[targets[left]] = window, state
    normed = rms_norm(read, call.gated_norm, call.head_eps()).flatten(1)
    return (normed * F.silu(z)).to(call.dtype())


def _front(call: Operands) -> Tensor:
    return _delta_rule(call, _inputs(call))


def _relate_inputs(call: Operands, sizes: dict[str, int]) -> None:
    given_together(call, "in_z_weight in_a_weight")
    width = sum(sizes.get(f"in_{name}_width", 0) for name in ("qkv", "z", "b", "a"))
    sizes["projected_width"] = width


def _relate_rule(call: Operands, sizes: dict[str, int]) -> None:
    heads, channels = sizes["value_heads"], sizes["channels"]
    values = heads * sizes["value_dim"]
    pair = 2 * sizes["key_dim"]
    key_heads, rest = (channels - values) // pair, (channels - values) % pair
    require(
        key_heads > 0 and rest == 0 and heads % key_heads == 0,
        f"conv_kernel has {channels} channels, which are not {values} values beside queries and "
        f"keys of {sizes['key_dim']} for a divisor of {heads} heads",
    )
    widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if call.packed:
        widths = {"qkv": channels + values, "z": 0, "b": 2 * heads, "a": 0}
    for name, width in widths.items() if "in_qkv_width" in sizes else ():
        rows = sizes.get(f"in_{name}_width", 0)
        require(
            rows == width,
            f"in_{name}_weight has {rows} rows, and with packed={call.packed} needs {width}",
        )
    require(
        sizes["projected_width"] == sum(widths.values()),
        f"projected has {sizes['projected_width']} columns, and needs {sum(widths.values())}",
    )
    require(
        sizes.setdefault("q_width", values) == values,
        f"o_weight has {sizes['q_width']} columns, and recurrent_cache gives {values} values",
    )
    require(sizes["kept"] <= MOST_KEPT, f"states_to has more than {MOST_KEPT} columns")
    sizes["key_heads"] = key_heads


_INPUTS = "hidden attn_norm in_qkv_weight in_b_weight"
_INPUT_OPTIONS = (
    "in_z_weight in_a_weight token_mask zero_centered "
    "in_qkv_weight_scale in_z_weight_scale in_b_weight_scale in_a_weight_scale"
)
_RULE = "conv_kernel a_log dt_bias gated_norm conv_cache recurrent_cache states_from states_to"
_RULE_OPTIONS = "query_starts packed eps qk_eps executor"

DELTA_LAYER = Contract(
    "delta_layer",
    f"{_INPUTS} {_RULE} o_weight mlp_norm gate_weight up_weight down_weight",
    f"{_RULE_OPTIONS} {_INPUT_OPTIONS} "
    "o_weight_scale gate_weight_scale up_weight_scale down_weight_scale",
    Spec("tokens hidden"),
    lambda call: output_mlp(call, _front(call)),
    (_relate_inputs, _relate_rule),
    starts_layer=True,
    ends_layer=True,
    later=ADAPTERS,
)
# What comes before `output_moe`.
DELTA_FRONT = Contract(
    "delta_front",
    f"{_INPUTS} {_RULE}",
    f"{_RULE_OPTIONS} {_INPUT_OPTIONS}",
    Spec("tokens q_width"),
    _front,
    (_relate_inputs, _relate_rule),
    starts_layer=True,
    chained=1,
    later=ADAPTERS,
)
# transformers splits each projection's rows over the ranks, and gathers both of these results.
DELTA_INPUTS = Contract(
    "delta_inputs",
    _INPUTS,
    f"eps executor {_INPUT_OPTIONS}",
    Spec("tokens projected_width"),
    _inputs,
    (_relate_inputs,),
    starts_layer=True,
    chained=1,
    later=ADAPTERS,
)
DELTA_OUTPUT = Contract(
    "delta_output",
    f"projected {_RULE} o_weight",
    f"{_RULE_OPTIONS} o_weight_scale",
    Spec("tokens hidden", Kind.FLOAT32),
    lambda call: project(call, call.o, _delta_rule(call, call.projected)),
    (_relate_rule,),
    chained=1,
    later=ADAPTERS,
)

CONTRACTS = (DELTA_LAYER, DELTA_FRONT, DELTA_INPUTS, DELTA_OUTPUT)
