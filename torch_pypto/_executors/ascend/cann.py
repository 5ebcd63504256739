"""The `ascend-cann` executor: `ascend`, with CANN's operator as the attention stage."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._ops.checks import check
from ..._ops.contract import Arguments, Contract, Sizes
from ..._ops.families.gqa import OUTPUT_MLP, QKV_ROPE_CACHE
from ..._ops.operands import Operands
from ..._runtime.choice import Runner
from ..._runtime.shared import Shared, SharingArguments, shared_by
from . import launch
from .npu import card, fused_attention


def _stage(contract: Contract) -> Callable[[dict[str, Any], Shared], Tensor]:
    """Runs a part of a layer on `ascend`, from the layer's named arguments."""
    runner = None

    def run(named: dict[str, Any], shared: Shared) -> Tensor:
        nonlocal runner
        args = SharingArguments(contract.positional(Operands.of((named).items())))
        args.shared = shared
        if runner is None:
            call = contract.bind(args)
            runner = launch.prepare(contract, call, check(contract, call))
        return runner(args)

    return run


def declines(contract: Contract, call: Operands) -> str | None:
    if (why := launch.declines(contract, call)) or "block_table" not in contract.names:
        return why
    sizes = check(contract, call)
    return fused_attention.declines(call, sizes["tokens"], sizes["heads"])


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    if "block_table" not in contract.names:
        return launch.prepare(contract, call, sizes)
    before, after = _stage(QKV_ROPE_CACHE), _stage(OUTPUT_MLP)
    npu, device = card.torch_npu().npu, call.key_cache.device

    def run(args: Arguments) -> Tensor:
        call, shared = contract.bind(args), shared_by(args)
        with npu.device(device):
            # Both may refuse, which they must do before the cache is written.
            card.check_formats(call.tensors())
            paging = fused_attention.plan(call, shared)
            if "query" in contract.names:
                return fused_attention.attend(call, call.query, paging)
            attended = fused_attention.attend(call, before(vars(call), shared), paging)
            return after(vars(call) | {"attended": attended}, shared)

    return run
