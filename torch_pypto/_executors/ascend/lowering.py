"""From a call to a PyPTO kernel's spec and tensors. Weights and caches are only viewed."""

import math
from functools import cache
from importlib.util import find_spec
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor
from torch_pypto_kernels.ascend import formats
from torch_pypto_kernels.ascend.spec import (
    MOST_DEPTH,
    MOST_ELEMENTS,
    KernelSpec,
    Parameter,
    WeightSpec,
    bank_name,
)

from ..._ops.checks import check
from ..._ops.contract import Contract, Sizes
from ..._ops.families import FAMILY_OF, modules_in
from ..._ops.operands import Operands
from ..._ops.weights import Grouped, Weight, expert
from ..._runtime.shared import Shared
from . import families
from .buckets import bucket, padded, padded_count
from .npu.chips import CUBE_CORES, DEFAULT_CHIP
from .pypto import package

_MOST_RANK = 1024
_FAMILIES: dict[str, families.Family] = modules_in(families.__name__)


class Kernel(NamedTuple):
    """`tensors` are the spec's parameters, in their order."""

    spec: KernelSpec
    tensors: dict[str, Tensor]

    def with_temporaries(self) -> dict[str, Tensor]:
        """All that the kernel is launched with."""
        first = next(iter(self.tensors.values()))
        tokens = len(self.tensors.get("lengths", first))
        tokens += -tokens % self.spec.rows
        return self.tensors | {
            each.name: first.new_empty(each.shape(tokens), dtype=getattr(torch, each.dtype))
            for each in self.spec.temporaries
        }


@cache
def _has_product(format: str) -> bool:
    return find_spec(f"{formats.__name__}.{format}") is not None


def _weight_problem(weight: Weight) -> str | None:
    values = weight.values
    if not _has_product(weight.format.name):
        return (
            f"is {weight.format.name}, for which there is no PyPTO kernel: "
            "convert the checkpoint with `torch-pypto quantize`"
        )
    if weight.adapter is not None and (rank := len(weight.adapter.a)) > _MOST_RANK:
        return f"has an adapter of rank {rank}, and the PyPTO kernels take {_MOST_RANK}"
    if not values.is_contiguous():
        return "is not contiguous"
    if (depth := weight.inputs) % 16 or depth > MOST_DEPTH:
        return f"has {depth} columns, not a multiple of 16 up to {MOST_DEPTH}"
    if (size := values.shape[-2:].numel()) > MOST_ELEMENTS:
        return f"has a matrix of {size:,} elements, and PyPTO takes {MOST_ELEMENTS:,}"
    return None


def declines(contract: Contract, call: Operands) -> str | None:
    """Why no kernel can take this call, on any device."""
    if (family := _FAMILIES.get(FAMILY_OF[contract.name])) is None:
        return "there is no PyPTO kernel for this op"
    if call.dtype() not in (torch.bfloat16, torch.float16):
        return (
            f"the PyPTO kernels take bfloat16 and float16, not {call.dtype()}: "
            "load the model in one of those"
        )
    if reason := family.declines(contract, call):
        return reason
    for name, weight in call.weights().items():
        if problem := _weight_problem(weight):
            return f"{name}_weight {problem}"
    return package.problem()


def _in_banks(weights: dict[str, Weight]) -> dict[str, Weight]:
    """With the stacks of experts cut alike, into as few views as PyPTO's tensors can hold."""
    stacks = {name: each for name, each in weights.items() if each.values.dim() == 3}
    if all(each.values.numel() <= MOST_ELEMENTS for each in stacks.values()):
        return weights
    (held,) = {len(each.values) for each in stacks.values()}
    most = min(MOST_ELEMENTS // each.values[0].numel() for each in stacks.values())
    size = math.ceil(held / math.ceil(held / most))
    return weights | {
        bank_name(name, bank): expert(stack, slice(first, first + size))
        for name, stack in stacks.items()
        for bank, first in enumerate(range(0, held, size))
    }


def _as_codes(weight: Weight, tokens: int) -> Weight:
    """A stack, even of one. `Codes` has the shapes."""
    assert weight.scale is not None
    values = weight.values.view(-1, *weight.values.shape[-2:])
    groups = weight.scale.shape[weight.values.dim() - 1]
    scale = weight.scale.reshape(*values.shape[:2], *[groups] * (tokens > 1), -1)
    bias, order = (
        None if x is None else x.view(len(values), -1) for x in (weight.bias, weight.order)
    )
    return Weight(weight.format, values, scale, bias, order)


def _weight_tensors(name: str, weight: Weight, tokens: int) -> dict[str, Tensor]:
    """An expert's outputs follow the one before's. Scales and biases have a column for each."""
    if isinstance(weight.format, Grouped):
        parts = _as_codes(weight, tokens).arguments(name)
        return {part: x for part, x in parts.items() if isinstance(x, Tensor)}
    values = weight.values.flatten(0, -2)
    scale, bias = (
        None if x is None else x.reshape(len(values), -1).T for x in (weight.scale, weight.bias)
    )
    return Weight(weight.format, values, scale, bias).arguments(name)


def _weight_spec(name: str, weight: Weight) -> WeightSpec:
    form, sizes = weight.format, (weight.values.shape[:-1].numel(), weight.inputs)
    return WeightSpec(name, form.name, *sizes, form.quantizes_inputs, isinstance(form, Grouped))


def _as_parameter(tensor: Tensor) -> Tensor:
    return (tensor.int() if tensor.dtype == torch.int64 else tensor).contiguous()


class Lowering:
    """Serves every call of one signature. `ascend`, `sim` and the cost model all come this way."""

    def __init__(
        self, contract: Contract, sizes: Sizes, cube_cores: int = CUBE_CORES[DEFAULT_CHIP]
    ) -> None:
        self._contract, self._sizes, self._cube_cores = contract, sizes, cube_cores
        self._family = _FAMILIES[FAMILY_OF[contract.name]]
        self._spec: KernelSpec | None = None

    def new_result(self, call: Operands) -> Tensor:
        """With a row for each token of the bucket, the call's own first."""
        (tokens, *rest), dtype = self._contract.result_type(call, self._sizes)
        return call.first().new_empty([padded_count(tokens), *rest], dtype=dtype)

    def __call__(self, call: Operands, out: Tensor, shared: Shared) -> Kernel:
        """What a step's layers share is lowered for the first only."""
        family, contract = self._family, self._contract

        def step_tensors() -> dict[str, Tensor]:
            found = family.step_tensors(contract, call, self._sizes["tokens"])
            return {name: _as_parameter(tensor) for name, tensor in found.items()}

        step = shared.once(self, step_tensors)
        tensors = {name: x for name, x in call.tensors().items() if name not in family.REPLACED}
        tensors["out"] = out
        for name in tensors.keys() - step.keys():
            if name in family.BY_TOKEN:
                tensors[name] = padded(tensors[name], len(out))
            elif name.endswith(("_norm", "_norm_bias")):
                tensors[name] = tensors[name][None]
        for name, weight in _in_banks(call.weights()).items():
            tensors |= _weight_tensors(name, weight, self._sizes["tokens"])
        tensors |= step
        tensors |= family.layer_tensors(contract, call, tensors)
        tensors = {name: _as_parameter(tensor) for name, tensor in tensors.items()}
        self._spec = self._spec or self._spec_of(call, tensors)
        return Kernel(self._spec, tensors)

    def _spec_of(self, call: Operands, tensors: dict[str, Tensor]) -> KernelSpec:
        """Leaves out the sizes of the context and the cache, and the batch's within its bucket."""
        family, tokens = self._family, self._sizes["tokens"]
        by_token = (*family.BY_TOKEN, "out") if tokens > bucket(tokens) else ()

        def parameter(name: str, tensor: Tensor) -> Parameter:
            dynamic = {0} if name in by_token else family.DYNAMIC_AXES.get(name, ())
            shape = tuple(None if axis in dynamic else n for axis, n in enumerate(tensor.shape))
            return Parameter(name, str(tensor.dtype).removeprefix("torch."), shape)

        common = KernelSpec(
            family=FAMILY_OF[self._contract.name],
            op=self._contract.name,
            parameters=tuple(parameter(name, tensor) for name, tensor in tensors.items()),
            weights=tuple(starmap(_weight_spec, _in_banks(call.weights()).items())),
            rows=bucket(tokens),
            cube_cores=self._cube_cores,
            eps=call.eps,
            residual=call.residual,
            zero_centered=call.zero_centered,
            adapters=tuple((name, each.scale) for name, each in call.given_adapters().items()),
        )
        return family.spec(self._contract, call, self._sizes, common)


def lower(contract: Contract, call: Operands) -> Kernel:
    """The kernel that `ascend` would launch for one call. Raises ValueError if there is none."""
    sizes = check(contract, call)
    if reason := declines(contract, call):
        raise ValueError(reason)
    lowering = Lowering(contract, sizes)
    return lowering(call, lowering.new_result(call), Shared())
