"""The arguments of a mixture of experts as the PyPTO kernels take them."""

from dataclasses import replace

import torch
from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec, Routing

from ...._ops.contract import Contract, Sizes
from ...._ops.families import moe
from ...._ops.operands import Operands
from ...._runtime.shared import Shared
from .. import lowering

OPS = tuple(contract.name for contract in moe.CONTRACTS)
BY_TOKEN = ("real", "chosen")
DYNAMIC_AXES = {"count": {0}}

_MOST_EXPERTS = 2048  # a token's scores are sorted within one vector core's memory


def declines(call: Operands) -> str | None:
    if (count := len(call.router_weight)) > _MOST_EXPERTS:
        return f"there are {count} experts, and the PyPTO kernels take {_MOST_EXPERTS}"
    return lowering.declines(call)


def with_experts(tensors: dict[str, Tensor], tokens: int, shared: Shared) -> dict[str, Tensor]:
    """Completes lowered `tensors` for a mixture over so many real tokens."""
    rows, device = lowering.padded_shape([tokens])[0], tensors["router_weight"].device

    def real() -> Tensor:
        return (torch.arange(rows, device=device) < tokens).float()[:, None]

    found = {"real": shared.once((__name__, tokens, device), real)}
    found["count"] = found["real"][:tokens, 0]
    for name in ("experts_in_weight", "experts_out_weight"):
        found[name] = tensors[name].flatten(0, 1)
    if "chosen" in tensors:
        found["chosen"] = lowering.padded(tensors["chosen"], rows)
    return tensors | found


def routing(call: Operands) -> Routing:
    return Routing(*(getattr(call, name) for name in Routing._fields))


def kernel_tensors(call: Operands, out: Tensor, shared: Shared | None = None) -> dict[str, Tensor]:
    # `hidden` may come with the padding of the layer before.
    tokens = len(vars(call).get("attended", call.hidden))
    return with_experts(lowering.kernel_tensors(call, out), tokens, shared or Shared())


def kernel_spec(
    contract: Contract, call: Operands, sizes: Sizes, tensors: dict[str, Tensor]
) -> KernelSpec:
    return replace(
        lowering.kernel_spec(contract, call, sizes, tensors),
        parameters=lowering.parameters(tensors, sizes["tokens"], BY_TOKEN, DYNAMIC_AXES),
        routing=routing(call),
    )
