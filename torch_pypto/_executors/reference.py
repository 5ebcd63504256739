"""The `reference` executor: each op's definition, on any device."""

import torch
from torch import Tensor

from .._ops.contract import Arguments, Contract, Sizes
from .._ops.operands import Operands
from .._runtime import native
from .._runtime.choice import Runner


def declines(contract: Contract, call: Operands) -> str | None:
    return None


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    device = call.first().device.type

    def run(args: Arguments) -> Tensor:
        if device == "cpu":
            native.reader(contract).check_indices(args)
        with torch.autocast(device, enabled=False):
            return contract.reference(contract.bind(args)).contiguous()

    return run
