"""The `ascend-cann` executor: `ascend`, with CANN's operator as the attention stage."""

from torch import Tensor

from ..._ops.checks import check
from ..._ops.contract import Arguments, Contract, Sizes
from ..._ops.families.gqa import (
    ATTENTION_FRONT,
    DECODE_LAYER,
    OUTPUT_MLP,
    PAGED_ATTENTION,
    PREFILL_LAYER,
    QKV_ROPE_CACHE,
)
from ..._ops.operands import Operands
from ..._runtime.choice import Runner
from ..._runtime.shared import Shared, SharingArguments, shared_by
from . import launch
from .npu import card, fused_attention

_ATTENDING = (DECODE_LAYER, PREFILL_LAYER, ATTENTION_FRONT, PAGED_ATTENTION)


def _sharing(stage: Contract, call: Operands, shared: Shared) -> Arguments:
    args = SharingArguments(stage.positional(call))
    args.shared = shared
    return args


def declines(contract: Contract, call: Operands) -> str | None:
    if (why := launch.declines(contract, call)) or "block_table" not in contract.names:
        return why
    if contract not in _ATTENDING:
        return f"CANN's attention serves {', '.join(each.name for each in _ATTENDING)} only"
    if call.q_gated:
        return "CANN's attention has no output gate"
    sizes = check(contract, call)
    return fused_attention.declines(call, sizes["tokens"], sizes["heads"])


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    if contract not in _ATTENDING:
        return launch.prepare(contract, call, sizes)
    before, after = (launch.prepare(x, call, sizes) for x in (QKV_ROPE_CACHE, OUTPUT_MLP))
    npu, device = card.torch_npu().npu, call.key_cache.device

    def run(args: Arguments) -> Tensor:
        call, shared = contract.bind(args), shared_by(args)
        with npu.device(device):
            # Both may refuse, which they must do before the cache is written.
            card.check_formats(call.tensors())
            paging = fused_attention.plan(call, shared)
            if contract is PAGED_ATTENTION:
                return fused_attention.attend(call, call.query, paging)
            query = before(_sharing(QKV_ROPE_CACHE, call, shared))
            call.attended = fused_attention.attend(call, query, paging)
            if contract is ATTENTION_FRONT:
                return call.attended
            return after(_sharing(OUTPUT_MLP, call, shared))

    return run
