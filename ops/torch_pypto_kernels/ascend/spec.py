"""What a PyPTO kernel is compiled for. Importable without PyPTO."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from .temporaries import Temporary

MOST_ELEMENTS = 2**31 - 1  # of a tensor
MOST_DEPTH = 65535  # elements from a row of a product's operand to the next
# Tokens of one sequence that share a pass over its cache in a prefill.
QUERY_TILE = 64
# Positions of a sequence that one load from the cache brings.
CONTEXT_TILE = 128


def bank_name(weight: str, bank: int) -> str:
    """A stack of experts beyond `MOST_ELEMENTS` is given as several weights."""
    return f"{weight}_{bank}" if bank else weight


class Parameter(NamedTuple):
    """A contiguous tensor argument. An axis of None is read at run time."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


class WeightSpec(NamedTuple):
    """Its tensors are the parameters `{name}_weight`, `{name}_weight_scale` and `{name}_bias`."""

    name: str
    format: str  # a module of `formats`
    outputs: int
    inputs: int
    quantizes_inputs: bool
    is_grouped: bool  # its tensors are as `Codes` has them, and may include `{name}_weight_order`


@dataclass(frozen=True, kw_only=True)
class KernelSpec:
    """Everything that the generated code depends on, and so the key of a compiled kernel.

    Each family's subclass adds its own scalars and temporaries.
    """

    family: str
    op: str
    parameters: tuple[Parameter, ...]
    weights: tuple[WeightSpec, ...]
    rows: int  # tokens that one pass over the weights serves
    cube_cores: int  # of the chip, which has twice as many vector cores
    eps: float
    residual: bool
    zero_centered: bool
    # Each one's weight and scale. Its matrices are `{weight}_adapter_a` and `{weight}_adapter_b`.
    adapters: tuple[tuple[str, float], ...] = ()

    @property
    def chunked(self) -> bool:
        """Whether the kernel takes any number of tokens, `rows` at a time."""
        return self.parameters[0].shape[0] is None

    @property
    def title(self) -> str:
        tokens = f"{'over' if self.chunked else 'up to'} {self.rows} tokens"
        return f"{self.op} for {'one token' if self.rows == 1 else tokens}"

    @property
    def keeps_projections(self) -> bool:
        """Whether a projection of all the tokens passes from one loop to another."""
        return False

    @property
    def adds_experts_in_turn(self) -> bool:
        """Whether it adds one to a running sum in each turn of a loop that holds no other."""
        stacks = [each for each in self.weights if each.name == "experts_in"]
        return self.rows > 1 and any(not each.is_grouped for each in stacks)

    @cached_property
    def temporaries(self) -> tuple[Temporary, ...]:
        unread = [Temporary("unread", (1, 8), "float32")] if self.chunked else []
        model = self.parameters[0].dtype
        return tuple(x._replace(dtype=x.dtype or model) for x in (*unread, *self._temporaries()))

    def _temporaries(self) -> Iterable[Temporary]:
        return ()

    def size(self, parameter: str, axis: int) -> int:
        """Of a static axis."""
        (size,) = (shape[axis] for name, _, shape in self.parameters if name == parameter)
        assert size is not None
        return size

    def weight(self, name: str) -> WeightSpec:
        return {each.name: each for each in self.weights}[name]

    def quantizes_for(self, weight: str) -> bool:
        return self.weight(weight).quantizes_inputs


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(KernelSpec):
    """Of a family that attends. Its ops that do not may leave these as they are."""

    heads: int = 0
    kv_heads: int = 1
    head_dim: int = 0
    head_major: bool = False  # the cache is [page, kv_head, token, head_dim] in memory
    whole_tiles: bool = False  # a page holds a whole number of context tiles
    scale: float = 0.0
    window: int = 0
    top_k: int = 0  # of the indexer, if there is one
