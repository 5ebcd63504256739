"""The ops of DeepSeek V4, whose blocks read from and write to several residual streams."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ...adapters import ADAPTERS
from ...checks import require
from ...contract import Contract
from ...operands import Kind, Operands, Spec
from ...reference import mlp, rms_norm
from .. import moe
from . import attention

_MOST_STREAMS = 16
_MOST_SINKHORN_STEPS = 1000


def _mixes(call: Operands) -> list[Tensor]:
    """The logits of how the streams are read and, for a block, written and carried over."""
    count, flat = call.streams.shape[1], call.streams.flatten(1).float()
    raw = F.linear(F.rms_norm(flat, flat.shape[1:], eps=call.eps), call.mix.values.float())
    parts = [count, count, count * count][: len(call.mix_scale)]
    logits = zip(raw.split(parts, 1), call.mix_scale, call.mix_base.split(parts), strict=True)
    return [x * scale.float() + base for x, scale, base in logits]


def _read(call: Operands) -> Tensor:
    collapsed = ((_mixes(call)[0].sigmoid() + call.mix_eps)[..., None] * call.streams).sum(1)
    return rms_norm(collapsed, call.block_norm, call.eps)


def _write(call: Operands, result: Tensor) -> Tensor:
    _, write, carry = _mixes(call)
    carry = carry.unflatten(1, (write.shape[1], -1)).softmax(2) + call.mix_eps
    for step in range(2 * call.sinkhorn_steps - 1):
        carry = carry / (carry.sum(1 + step % 2, keepdim=True) + call.mix_eps)
    written = 2 * write.sigmoid()[..., None] * result[:, None]
    return (written + carry.mT @ call.streams.float()).to(call.dtype())


def _relate(parts: int) -> Callable[[Operands, dict[str, int]], None]:
    def relate(call: Operands, sizes: dict[str, int]) -> None:
        count = sizes["streams"]
        require(count <= _MOST_STREAMS, f"streams has {count} streams, over {_MOST_STREAMS}")
        shape = [count if parts == 1 else (2 + count) * count, count * sizes["hidden"]]
        require(
            [sizes["mixes"], sizes["streams*hidden"]] == shape,
            f"mix_weight must be {shape} for {count} streams and is {list(call.mix.values.shape)}",
        )
        require(sizes["mix_parts"] == parts, f"mix_scale must have {parts} elements")
        require(
            1 <= call.sinkhorn_steps <= _MOST_SINKHORN_STEPS,
            f"sinkhorn_steps must be 1 to {_MOST_SINKHORN_STEPS} and is {call.sinkhorn_steps}",
        )

    return relate


_MIX = "streams mix_weight mix_base mix_scale block_norm"

HYPER_ATTENTION = Contract(
    "hyper_attention",
    f"{_MIX} q_down_weight q_down_norm q_up_weight kv_down_weight kv_norm sinks o_down_weight "
    "o_up_weight cos sin latent_cache slots block_table lengths window",
    f"query_starts mask eps scale mix_eps sinkhorn_steps executor {attention.COMPRESSOR} "
    f"{attention.COMPRESSOR_PAGING} {attention.INDEXER} top_k "
    "q_down_weight_scale q_up_weight_scale kv_down_weight_scale o_up_weight_scale "
    "index_q_weight_scale",
    Spec("tokens streams hidden"),
    lambda call: _write(call, attention.attention(call, _read(call))),
    (_relate(3), attention.relate),
    starts_layer=True,
    takes_orders=False,
    later=ADAPTERS,
)
HYPER_MOE = Contract(
    "hyper_moe",
    f"{_MIX} {moe.REQUIRED}",
    f"{moe.OPTIONS} mix_eps sinkhorn_steps",
    Spec("tokens streams hidden"),
    lambda call: _write(call, moe.mixture(call, _read(call))),
    (_relate(3), moe.relate),
    ends_layer=True,
    later=ADAPTERS,
)
# Over ranks, `hyper_moe` is cut where the parts of its block are summed: a stream wide, not four.
HYPER_MOE_BLOCK = Contract(
    "hyper_moe_block",
    HYPER_MOE.required,
    f"{moe.OPTIONS} mix_eps",
    Spec("tokens hidden", Kind.FLOAT32),
    lambda call: moe.mixture(call, _read(call)),
    HYPER_MOE.relations,
    later=ADAPTERS,
)
HYPER_MLP_BLOCK = Contract(
    "hyper_mlp_block",
    f"{_MIX} gate_weight up_weight down_weight",
    "swiglu_limit eps mix_eps executor gate_weight_scale up_weight_scale down_weight_scale",
    Spec("tokens hidden", Kind.FLOAT32),
    lambda call: mlp(call, _read(call)),
    (_relate(3),),
    later=ADAPTERS,
)
HYPER_WRITE = Contract(
    "hyper_write",
    _MIX.replace("block_norm", "hidden"),
    "eps mix_eps sinkhorn_steps executor",
    Spec("tokens streams hidden"),
    lambda call: _write(call, call.hidden),
    (_relate(3),),
    ends_layer=True,
)
HYPER_HEAD = Contract(
    "hyper_head",
    _MIX.removesuffix(" block_norm"),
    "block_norm eps mix_eps executor",
    Spec("tokens hidden"),
    lambda call: _read(call).to(call.dtype()),
    (_relate(1),),
)

CONTRACTS = (HYPER_ATTENTION, HYPER_MOE, HYPER_MOE_BLOCK, HYPER_MLP_BLOCK, HYPER_WRITE, HYPER_HEAD)
