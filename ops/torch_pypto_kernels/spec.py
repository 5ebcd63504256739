"""What a PyPTO kernel is compiled for. Importable without PyPTO."""

from dataclasses import dataclass
from typing import NamedTuple


class Parameter(NamedTuple):
    """A contiguous tensor argument. An axis of None is read at run time."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]


class Routing(NamedTuple):
    """The scalars of a mixture of experts, named as in the ops."""

    top_experts: int
    scoring: str
    normalize: bool
    routed_scale: float
    groups: int
    top_groups: int
    first_expert: int
    swiglu_limit: float | None


class Mixing(NamedTuple):
    """The scalars of a hyper-connection."""

    streams: int
    eps: float
    sinkhorn_steps: int


@dataclass(frozen=True)
class KernelSpec:
    """Everything that the generated code depends on, and so the key of a compiled kernel."""

    op: str
    parameters: tuple[Parameter, ...]
    rows: int  # tokens that one pass over the weights serves
    cube_cores: int = 24  # of the chip, which has twice as many vector cores
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    head_major: bool = False  # the cache is [page, kv_head, token, head_dim] in memory
    whole_tiles: bool = False  # a page holds a whole number of context tiles
    eps: float = 0.0
    qk_eps: float = 0.0
    scale: float = 0.0
    window: int = 0
    interleaved: bool = False
    deinterleave: bool = False
    residual: bool = True
    top_k: int = 0
    state_rows: int = 0  # no state cache has more
    index_eps: float = 0.0
    routing: Routing | None = None
    mixing: Mixing | None = None

    @property
    def chunked(self) -> bool:
        """Whether the kernel takes any number of tokens, `rows` at a time."""
        return self.parameters[0].shape[0] is None

    @property
    def title(self) -> str:
        tokens = f"{'over' if self.chunked else 'up to'} {self.rows} tokens"
        return f"{self.op} for {'one token' if self.rows == 1 else tokens}"


MOST_ELEMENTS = 2**31 - 1  # of a tensor
MOST_DEPTH = 65535  # elements from a row of a product's operand to the next
# Tokens of one sequence that share a pass over its cache in a prefill.
QUERY_TILE = 64
# Positions of a sequence that one load from the cache brings.
CONTEXT_TILE = 128


def bundle_for(spec: KernelSpec) -> int:
    """The KV heads that a decode step reads in one load. Head-major pages keep them apart."""
    group = spec.heads // spec.kv_heads
    most = 1 if spec.head_major else max(min(512 // spec.head_dim, 32 // group), 1)
    return max(n for n in range(1, most + 1) if spec.kv_heads % n == 0)
