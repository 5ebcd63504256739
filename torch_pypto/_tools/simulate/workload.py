"""What a model family gives to be priced."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..._executors.ascend.lowering import Kernel
from ..._ops.contract import Contract
from ..._ops.operands import PROJECTION_OF, SPECS, Kind, Operands
from ..._ops.weights import Grouped, Weight
from .quantization import Quantization

PAGE_SIZE = 128
_MOST_BATCH = 256
_MOST_ROWS = 4096
_MOST_POSITIONS = 1 << 19  # batch times context; the cost model holds three copies of the cache


@dataclass(frozen=True)
class Step:
    """A bf16 step of `batch` sequences, each with `context` tokens, its new ones included."""

    batch: int = 1
    context: int = 1024
    quantization: Quantization | None = None  # of the layer's projections
    unfused: bool = False  # each stage is a launch of its own
    tp: int = 1  # the ranks that a layer is split over, of which the first is priced
    tokens: int = 1  # new in each sequence: drafts after the last token, or a prompt

    def __post_init__(self) -> None:
        if self.batch > _MOST_BATCH or self.batch * self.context > _MOST_POSITIONS:
            raise ValueError(
                f"the limits are a batch of {_MOST_BATCH} and {_MOST_POSITIONS:,} tokens of "
                f"context in all, and this is {self.batch:,} x {self.context:,}"
            )
        if self.tokens > self.context or self.rows > _MOST_ROWS:
            raise ValueError(
                f"new tokens must be within the context and at most {_MOST_ROWS:,} in all, and "
                f"this is {self.batch:,} x {self.tokens:,} in a context of {self.context:,}"
            )
        if self.unfused and self.tp > 1:
            raise ValueError("a rank's shard is two fused blocks, so it cannot be priced unfused")

    def __str__(self) -> str:
        extras = f", {self.quantization.name}" if self.quantization else ""
        extras += f", {self.tokens:,} new tokens" * (self.tokens > 1)
        extras += ", unfused" * self.unfused
        shard = f", one of {self.tp} ranks" * (self.tp > 1)
        return f"batch {self.batch}, context {self.context:,}{extras}{shard}"

    def share(self, size: int, name: str) -> int:
        if size % self.tp:
            raise ValueError(f"{name} is {size}, which does not divide among {self.tp} ranks")
        return size // self.tp

    def require_one_token(self) -> None:
        if self.tokens > 1:
            raise ValueError(
                "several new tokens are priced only for dense layers of grouped-query attention"
            )

    @property
    def rows(self) -> int:
        return self.batch * self.tokens

    @property
    def pages(self) -> int:
        return self.batch * -(-self.context // PAGE_SIZE)

    def indices(self) -> dict[str, Tensor]:
        table = torch.arange(self.pages, dtype=torch.int32).view(self.batch, -1)
        positions = torch.arange(self.context - self.tokens, self.context, dtype=torch.int32)
        return {
            "block_table": table,
            "lengths": (positions + 1).repeat(self.batch),
            "slots": (table[:, :1] * PAGE_SIZE + positions).flatten(),
        }

    def _quantized(self, contract: Contract, name: str, shape: list[int]) -> Weight | None:
        if self.quantization is None or f"{name}_scale" not in contract.names:
            return None
        weight = self.quantization.weight(PROJECTION_OF[name], shape)
        if weight is None or weight.order is None:
            return weight
        # Loading widens what an op cannot reorder.
        is_cut = self.tp > 1 and name == "o_weight"
        return weight if f"{name}_order" in contract.names and not is_cut else None

    def call(
        self, contract: Contract, sizes: Mapping[str, Any], optional: Iterable[str], **scalars: Any
    ) -> Operands:
        """With those of `optional` that the op takes. Untouched, its floats take no memory."""
        sizes = {"tokens": self.rows, "pages": self.pages, "page_size": PAGE_SIZE, **sizes}
        named = scalars | self.indices()
        if "query_starts" in contract.required or self.tokens > 1:
            named["query_starts"] = torch.arange(self.batch + 1, dtype=torch.int32) * self.tokens
        names = [*contract.required.split(), *(n for n in optional if n in contract.names)]
        for name in (name for name in names if name not in named):
            shape = [sizes[axis] for axis in SPECS[name].axes.split()]
            dtype = torch.float32 if SPECS[name].kind is Kind.FLOAT32 else torch.bfloat16
            if weight := self._quantized(contract, name, shape):
                named |= weight.arguments(PROJECTION_OF[name])
            else:
                named[name] = torch.empty(shape, dtype=dtype)
        return contract.take(Operands.of(named.items()))


def bytes_of(call: Operands, *projections: str) -> int:
    """Of those weights that the call has, with their groups' scales."""
    weights = [x for name, x in call.weights().items() if name in projections]
    scales = [x.scale for x in weights if isinstance(x.format, Grouped)]
    return sum(x.nbytes for x in (*(x.values for x in weights), *scales) if x is not None)


def products_of(call: Operands, *projections: str) -> int:
    """Multiply-adds in 16 bits. One in int8 counts half."""
    weights = [x for name, x in call.weights().items() if name in projections]
    each = sum(len(x.values) * x.inputs // (1 + x.format.quantizes_inputs) for x in weights)
    return len(call.first()) * each


class Workload(NamedTuple):
    """One layer of `layers`, as kernels that run one after another.

    `stage_bytes` has the weights and live cache that each stage must read. Its keys are the
    kernels' semantic labels, in the order in which the stages end.
    """

    kernels: list[Kernel]
    stage_bytes: dict[str, int]
    layers: int
    head_bytes: int
    notes: tuple[str, ...] = ()  # what a reader of the figures must know
    whole: bool = True  # the kernels are all of a layer
    by_kernel: bool = False  # each stage is one whole kernel, whatever its labels
    kind: str = ""  # of layer, in a model that has several
    others: tuple["Workload", ...] = ()  # the model's other kinds
    stage_products: Mapping[str, int] = MappingProxyType({})  # of several new tokens


class Shape(Protocol):
    """All of a model that its time depends on."""

    def workload(self, step: Step) -> Workload: ...
