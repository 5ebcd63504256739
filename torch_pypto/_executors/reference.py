"""The `reference` executor: each op's definition, on any device."""

import torch
from torch import Tensor

from .._contracts.contract import Arguments, Contract, Sizes
from .._contracts.operands import Operands
from . import native
from .choice import Runner


def declines(contract: Contract, call: Operands) -> str | None:
    return None


def prepare(contract: Contract, call: Operands, sizes: Sizes) -> Runner:
    device = getattr(call, contract.names[0]).device.type

    def run(args: Arguments) -> Tensor:
        if device == "cpu":
            native.reader(contract).check_indices(args)
        with torch.autocast(device, enabled=False):
            return contract.reference(contract.bind(args)).contiguous()

    return run
