"""What these kernels are compiled for. Importable without PyPTO."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..spec import AttentionSpec
from ..temporaries import Temporary

_LAYERS = ("decode_layer", "prefill_layer")
_PROJECTING = (*_LAYERS, "attention_block")  # attention's result is their own
_ATTEND_WITHIN = (*_PROJECTING, "attention_front")  # and so are the queries


def bundle_of(heads: int, kv_heads: int, head_dim: int, head_major: bool) -> int:
    """The KV heads that a decode step reads in one load. Head-major pages keep them apart."""
    most = 1 if head_major else max(min(512 // head_dim, 32 // (heads // kv_heads)), 1)
    return max(n for n in range(1, most + 1) if kv_heads % n == 0)


@dataclass(frozen=True, kw_only=True)
class GqaSpec(AttentionSpec):
    prefill: bool = False  # a sequence's tokens attend together, in tiles
    qk_eps: float = 0.0
    interleaved: bool = False
    q_gated: bool = False
    has_final_norm: bool = False

    @property
    def bundle(self) -> int:
        return bundle_of(self.heads, self.kv_heads, self.head_dim, self.head_major)

    @property
    def spreads(self) -> bool:
        """Whether attention takes its queries from `spread`."""
        return (
            self.op in (*_ATTEND_WITHIN, "paged_attention") and not self.prefill and self.bundle > 1
        )

    @property
    def keeps_projections(self) -> bool:
        return self.op in _LAYERS and self.quantizes_for("down")

    def _temporaries(self) -> Iterator[Temporary]:
        if self.op in _ATTEND_WITHIN:
            shape = (1, self.heads * self.head_dim) if self.prefill else (self.heads, self.head_dim)
            if not self.spreads:
                yield Temporary("query", shape)
            if self.op in _PROJECTING:
                yield Temporary("attended", shape)
            if self.q_gated:
                yield Temporary("gate_logits", shape)
        if self.has_final_norm:
            dtype = "float32" if self.quantizes_for("head") else ""
            yield Temporary("normed", (1, self.size("hidden", 1)), dtype)
