"""The arguments of a mixture of experts as the PyPTO kernels take them."""

import torch
from torch_pypto_kernels.ascend.moe.spec import MoeSpec, Routing
from torch_pypto_kernels.ascend.spec import KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.operands import Operands
from ..buckets import padded_count
from . import Parameters

REPLACED = ()
BY_TOKEN = ("hidden", "attended", "real", "chosen")
DYNAMIC_AXES = {"count": {0}}

_MOST_EXPERTS = 2048  # a token's scores are sorted within one vector core's memory


def declines(contract: Contract, call: Operands) -> str | None:
    if (count := len(call.router.values)) > _MOST_EXPERTS:
        return f"there are {count} experts, and the PyPTO kernels take {_MOST_EXPERTS}"
    return None


def step_tensors(contract: Contract, call: Operands, tokens: int) -> Parameters:
    rows = torch.arange(padded_count(tokens), device=call.first().device)
    real = (rows < tokens).float()[:, None]
    return {"real": real, "count": real[:tokens, 0]}


def layer_tensors(contract: Contract, call: Operands, tensors: Parameters) -> Parameters:
    return {} if call.choice_bias is None else {"choice_bias": call.choice_bias[None]}


def routing(call: Operands) -> Routing:
    return Routing(*(getattr(call, name) for name in Routing._fields))


def spec(contract: Contract, call: Operands, sizes: Sizes, common: KernelSpec) -> MoeSpec:
    return MoeSpec(**vars(common), routing=routing(call))
