"""What these kernels are compiled for. Importable without PyPTO."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..mla.spec import selection_temporaries
from ..moe.spec import Routing
from ..spec import MOST_DEPTH, AttentionSpec
from ..temporaries import Temporary


class Mixing(NamedTuple):
    """The scalars of a hyper-connection."""

    streams: int
    eps: float
    sinkhorn_steps: int


def head_parts(heads: int, width: int, groups: int) -> int | None:
    """The fewest equal parts, of whole heads and groups, that are at most `MOST_DEPTH` wide."""
    most = math.gcd(heads, groups)
    fitting = (n for n in range(1, most + 1) if most % n == 0 and heads // n * width <= MOST_DEPTH)
    return next(fitting, None)


@dataclass(frozen=True, kw_only=True)
class V4Spec(AttentionSpec):
    mixing: Mixing
    routing: Routing | None = None
    state_rows: int = 0  # no state cache has more

    def _temporaries(self) -> Iterator[Temporary]:
        yield Temporary("mixes", (1, self.weight("mix").outputs), "float32")
        if self.op in ("hyper_attention", "hyper_moe", "hyper_write"):
            yield Temporary("carried", (1, self.size("streams", 1)), "float32")
            yield Temporary("shares", (1, self.mixing.streams), "float32")
        if self.op == "hyper_attention":
            yield Temporary("low_query", (1, self.weight("q_down").outputs))
            yield Temporary("query", (1, self.heads * self.head_dim))
            yield Temporary("mixed", (self.heads, self.head_dim))
            yield Temporary("low_output", (1, self.weight("o_down").outputs))
        if self.top_k:
            yield Temporary("index_query", (1, self.weight("index_q").outputs))
            yield Temporary("index_weights", (1, self.weight("index_head").outputs), "float32")
            yield from selection_temporaries(self.top_k)
