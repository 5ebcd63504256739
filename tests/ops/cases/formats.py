"""Each format with groups, which between them have every option."""

from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import torch

from torch_pypto._ops.operands import Operands
from torch_pypto._ops.samples.making import Coding
from torch_pypto._ops.weights import FP4, FP8, INT4, UINT4, UINT8

CODINGS = {
    "fp8": Coding(FP8, 32),
    "fp4": Coding(FP4, 32, torch.bfloat16),
    "int4": Coding(INT4, 16, torch.bfloat16),
    "uint4": Coding(UINT4, 32, torch.float16, ordered=True),
    "uint8": Coding(UINT8, 0),
}


def in_each_format(sample):
    return {f"in_{name}": replace(sample, coding=coding) for name, coding in CODINGS.items()}


class Mixed(NamedTuple):
    """A float sample whose projections take these codings in turn, so one kernel has several."""

    sample: object
    codings: tuple

    def operands(self, contract):
        call = self.sample.operands(contract)
        names = [name for name in call.weights() if f"{name}_weight_format" in contract.names]
        for name, coding in zip(names, cycle(self.codings)):
            coding = CODINGS.get(coding, coding)
            call |= Operands.of(coding.encode(getattr(call, name).values).arguments(name).items())
        return contract.take(call)


def mixed(sample, *codings):
    return Mixed(sample, codings or tuple(CODINGS))
