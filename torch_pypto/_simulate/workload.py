"""What a model family gives to be priced."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._pypto.cost_model import Kernel

PAGE_SIZE = 128
_MOST_BATCH = 256
_MOST_POSITIONS = 1 << 19  # batch times context; the cost model holds three copies of the cache


@dataclass(frozen=True)
class Step:
    """A bf16 decode step of `batch` sequences, each with `context` tokens, its new one included."""

    batch: int = 1
    context: int = 1024
    int8: bool = False  # the layer's projections
    unfused: bool = False  # each stage is a launch of its own

    def __post_init__(self) -> None:
        if self.batch > _MOST_BATCH or self.batch * self.context > _MOST_POSITIONS:
            raise ValueError(
                f"the limits are a batch of {_MOST_BATCH} and {_MOST_POSITIONS:,} tokens of "
                f"context in all, and this is {self.batch:,} x {self.context:,}"
            )

    def __str__(self) -> str:
        extras = ", int8" * self.int8 + ", unfused" * self.unfused
        return f"batch {self.batch}, context {self.context:,}{extras}"

    @property
    def pages(self) -> int:
        return self.batch * -(-self.context // PAGE_SIZE)

    def indices(self) -> dict[str, Tensor]:
        table = torch.arange(self.pages, dtype=torch.int32).view(self.batch, -1)
        return {
            "block_table": table,
            "lengths": torch.full((self.batch,), self.context, dtype=torch.int32),
            "slots": table[:, -1] * PAGE_SIZE + (self.context - 1) % PAGE_SIZE,
        }


class Workload(NamedTuple):
    """One layer of `layers`, as kernels that run one after another.

    `stage_bytes` has the weights and live cache that each stage must read. Its keys are the
    kernels' semantic labels, in the order in which the stages end.
    """

    kernels: list[Kernel]
    stage_bytes: dict[str, int]
    layers: int
    head_bytes: int


class Shape(Protocol):
    """All of a model that its time depends on."""

    def workload(self, step: Step) -> Workload: ...


class Family(Protocol):
    """A module of this package."""

    @property
    def PRESETS(self) -> Mapping[str, Shape]: ...

    @property
    def MODEL_TYPES(self) -> tuple[str, ...]: ...

    def from_config(self, config: Any) -> Shape: ...
