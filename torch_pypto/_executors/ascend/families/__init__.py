"""The families of ops that have PyPTO kernels."""

from typing import Protocol

from torch import Tensor
from torch_pypto_kernels.spec import KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.operands import Operands
from .. import lowering
from . import deepseek_v4, mla, moe


class Family(Protocol):
    """A module of this package. Its functions mean what `lowering`'s do."""

    @property
    def OPS(self) -> tuple[str, ...]: ...

    def declines(self, call: Operands) -> str | None: ...

    def kernel_tensors(self, call: Operands, out: Tensor) -> dict[str, Tensor]: ...

    def kernel_spec(
        self, contract: Contract, call: Operands, sizes: Sizes, tensors: dict[str, Tensor]
    ) -> KernelSpec: ...


_FAMILIES: tuple[Family, ...] = (lowering, mla, moe, deepseek_v4)
BY_OP = {name: family for family in _FAMILIES for name in family.OPS}


def declines(contract: Contract, call: Operands) -> str | None:
    """Why no kernel can take this call, on any device."""
    if contract.name not in BY_OP:
        return "there is no PyPTO kernel for this op"
    return BY_OP[contract.name].declines(call)
