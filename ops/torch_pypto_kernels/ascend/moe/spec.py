"""What these kernels are compiled for. Importable without PyPTO."""

from dataclasses import dataclass
from typing import NamedTuple

from ..spec import KernelSpec


class Routing(NamedTuple):
    """The scalars of a mixture of experts, named as in the ops."""

    top_experts: int
    scoring: str
    normalize: bool
    routed_scale: float
    groups: int
    top_groups: int
    ranked_by: int
    first_expert: int
    swiglu_limit: float | None


@dataclass(frozen=True, kw_only=True)
class MoeSpec(KernelSpec):
    routing: Routing
