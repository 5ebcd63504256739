"""What these kernels are compiled for. Importable without PyPTO."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..selection import selection_width
from ..spec import AttentionSpec
from ..temporaries import Temporary


def selection_temporaries(top_k: int) -> Iterator[Temporary]:
    yield Temporary("selected_rows", (1, selection_width(top_k)), "int32")
    yield Temporary("selected_bias", (1, selection_width(top_k)), "float32")


@dataclass(frozen=True, kw_only=True)
class MlaSpec(AttentionSpec):
    qk_eps: float
    index_eps: float
    deinterleave: bool
    interleaved: bool
    index_deinterleave: bool

    @property
    def keeps_projections(self) -> bool:
        return self.op != "lightning_indexer"

    def _temporaries(self) -> Iterator[Temporary]:
        if self.top_k:
            heads = self.weight("index_head").outputs
            yield Temporary("index_query", (1, heads, self.size("index_cache", 1)))
            yield Temporary("index_weights", (1, heads), "float32")
        if self.op in ("mla_prolog", "lightning_indexer"):
            return
        if self.top_k:
            yield from selection_temporaries(self.top_k)
        rank = self.size("latent_cache", 1)
        yield Temporary("absorbed", (1, self.heads * rank))
        yield Temporary("mixed", (self.heads, rank), axis=1)
        if self.op != "latent_attention":
            yield Temporary("query", (1, self.heads, self.head_dim))
        if self.op == "mla_block":
            yield Temporary("attended", (1, self.weight("o").inputs))
