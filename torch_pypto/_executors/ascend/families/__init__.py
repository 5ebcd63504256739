"""How each family's calls are lowered, in a module of the family's name."""

from collections.abc import Collection, Mapping
from typing import Protocol

from torch import Tensor
from torch_pypto_kernels.ascend.spec import KernelSpec

from ...._ops.contract import Contract, Sizes
from ...._ops.operands import Operands

Parameters = dict[str, Tensor]  # of a kernel, by name and in order


class Family(Protocol):
    """A module of this package. `Lowering` sees to weights, norms and the dtype of indices."""

    REPLACED: Collection[str]  # arguments that the kernels do not take as they are
    BY_TOKEN: Collection[str]  # parameters that are padded to the bucket
    DYNAMIC_AXES: Mapping[str, set[int]]  # of the others, the axes that are read at run time

    def declines(self, contract: Contract, call: Operands) -> str | None: ...

    def step_tensors(self, contract: Contract, call: Operands, tokens: int) -> Parameters:
        """The parameters that are the same for all of a step's layers with this signature."""

    def layer_tensors(self, contract: Contract, call: Operands, tensors: Parameters) -> Parameters:
        """What is to be added to or changed in `tensors`, the parameters so far."""

    def spec(
        self, contract: Contract, call: Operands, sizes: Sizes, common: KernelSpec
    ) -> KernelSpec: ...
