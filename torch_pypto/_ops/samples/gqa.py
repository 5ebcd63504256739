"""Samples for the ops of grouped-query attention and the MLP."""

from dataclasses import dataclass

import torch

from ..contract import Contract
from ..operands import Operands
from ..weights import INT8
from .making import Coding, Formats, Maker, Pages

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down", "head")


@dataclass(frozen=True)
class Widths:
    hidden: int = 192
    heads: int = 6
    kv_heads: int = 2
    head_dim: int = 64
    inner: int = 320
    vocab: int = 400


@dataclass(frozen=True)
class Sample:
    """A call to make up. `contexts` counts each sequence's tokens, the new ones included."""

    widths: Widths = Widths()
    dtype: torch.dtype = torch.bfloat16
    contexts: tuple[int, ...] = (300, 1, 129)
    new_tokens: tuple[int, ...] | None = None
    page_size: int = 128
    head_major: bool = False  # the strides of transformers' own caches
    norms: bool = True
    biases: bool = False
    masked: bool = False
    window: int = 0
    interleaved: bool = False
    rope_dim: int = 0  # if less than a head
    zero_centered: bool = False
    q_gated: bool = False
    int8: tuple[str, ...] = ()  # which of PROJECTIONS
    coding: Coding | None = None  # of the other projections
    norm_biases: bool = False
    seed: int = 0

    def operands(self, contract: Contract) -> Operands:
        w = self.widths
        maker = Maker(contract, self.contexts, self.new_tokens, self.dtype, self.seed)
        pages = Pages(maker, self.contexts, self.page_size)
        mask = maker.mask() if self.masked else None
        keys, values = (pages.cache(w.kv_heads, w.head_dim) for _ in range(2))
        if self.head_major:
            keys, values = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (keys, values))
        given = Operands(key_cache=keys, value_cache=values, mask=mask, window=self.window)
        given |= maker.step(pages, self.rope_dim or w.head_dim, self.interleaved)
        is_gated = self.q_gated and "q_gated" in contract.names
        given |= Operands(zero_centered=self.zero_centered, q_gated=is_gated)
        absent = [] if self.norms else ["q_norm", "k_norm", "final_norm", "final_norm_bias"]
        for name in contract.names:
            if name.endswith("bias") and not (self.norm_biases if "norm" in name else self.biases):
                absent.append(name)
        sizes = vars(w) | {"q_width": w.heads * w.head_dim, "kv_width": w.kv_heads * w.head_dim}
        sizes |= {"q_rows": sizes["q_width"] * (1 + is_gated), "outputs": w.inner}
        coded = dict.fromkeys((*PROJECTIONS, "linear"), self.coding) if self.coding else {}
        formats: Formats = {"linear": INT8, **coded, **dict.fromkeys(self.int8, INT8)}
        return maker.complete(given, absent, sizes, formats, wide=False)
