"""Samples for `moe`, `mla` and `deepseek_v4`, whose ops share most of their arguments."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..contract import Contract
from ..families import FAMILY_OF, mla
from ..families.deepseek_v4 import attention
from ..operands import PROJECTION_OF, SPECS, Operands
from ..weights import FLOAT, INT8
from .making import Coding, Maker, Pages, rope_tables


@dataclass(frozen=True)
class DeepseekWidths:
    """A `q_rank`, `top_k`, `inner` or `rate` of 0 leaves that part out.

    Those parts are the query's low rank, the indexer, the shared expert and the compressor.
    """

    hidden: int = 192
    heads: int = 4
    q_rank: int = 96
    kv_rank: int = 128
    rope_dim: int = 32
    plain_dim: int = 64
    value_dim: int = 48
    index_heads: int = 8
    index_dim: int = 64
    top_k: int = 32
    experts: int = 16
    top_experts: int = 3
    expert_inner: int = 64
    inner: int = 128
    streams: int = 4
    window: int = 32
    rate: int = 4
    overlap: bool = True
    o_groups: int = 2
    o_rank: int = 128


@dataclass(frozen=True)
class DeepseekSample:
    """A call to make up. `contexts` counts each sequence's tokens, the new ones included."""

    widths: DeepseekWidths = DeepseekWidths()
    dtype: torch.dtype = torch.bfloat16
    contexts: tuple[int, ...] = (300, 1, 129)
    new_tokens: tuple[int, ...] | None = None
    page_size: int = 128
    entry_page_size: int = 8
    wide: bool = True  # what may be fp32 is
    biases: bool = False
    masked: bool = False
    deinterleave: bool = True
    interleaved: bool = False
    index_deinterleave: bool = False
    reuses: bool = False  # an op that might have an indexer is given `selected`
    index_shift: int = 0  # latent positions, such as padding, that the index cache leaves out
    int8: bool = False
    coding: Coding | None = None  # in place of int8 or float
    scoring: str = "sigmoid"
    groups: tuple[int, int] = (2, 4)  # the best so many of so many
    ranked_by: int = 2
    hashed: bool = False
    held: range | None = None
    swiglu_limit: float | None = None
    residual: bool = True
    zero_centered: bool = False
    shared_gate: bool = False
    seed: int = 0

    def operands(self, contract: Contract) -> Operands:
        w, is_v4 = self.widths, FAMILY_OF[contract.name] == "deepseek_v4"
        maker = Maker(contract, self.contexts, self.new_tokens, self.dtype, self.seed)
        given = Operands(selected=self._selected(maker)) | self._routing(maker)
        # V4's window and states lie in rings.
        ring = max(w.window, 2 * w.rate) + max(map(len, maker.by_sequence)) if is_v4 else 0
        mask = maker.mask() if self.masked else None
        pages = Pages(maker, self.contexts, self.page_size, ring)
        given |= maker.step(pages, w.rope_dim, is_v4 or self.interleaved) | Operands(
            mask=mask,
            latent_cache=pages.cache(w.kv_rank),
            rope_cache=pages.cache(w.rope_dim),
            index_cache=pages.cache(w.index_dim),
            heads=w.heads,
            top_k=w.top_k,
            window=w.window,
            deinterleave=self.deinterleave,
            index_deinterleave=self.index_deinterleave,
            residual=self.residual,
            zero_centered=self.zero_centered,
        )
        if self.index_shift:
            given |= self._shifted(maker, pages)
        if is_v4 and w.rate:
            given |= self._compressors(maker, pages)
        formats = dict.fromkeys(
            PROJECTION_OF.values(), self.coding or (INT8 if self.int8 else FLOAT)
        )
        absent, sizes = self._absent(contract, is_v4), self._sizes(contract, is_v4)
        absent = [*absent, *["shared_gate_weight"] * (not self.shared_gate)]
        call = maker.complete(given, absent, sizes, formats, self.wide)
        if self.dtype != torch.float16:  # transformers keeps the compressors in fp32 only beside it
            pools = (x for x in call.tensors().items() if "pool_" in x[0] and "_weight" in x[0])
            call |= Operands.of((name, x.to(self.dtype)) for name, x in pools)
        return call

    def _selected(self, maker: Maker) -> Tensor:
        context = max(*self.contexts, self.widths.top_k)
        unseen = torch.arange(context) > maker.positions[:, None]
        best, selected = maker.uniform(context).masked_fill(unseen, -1).topk(self.widths.top_k)
        return selected.masked_fill(best < 0, -1).int()

    def _routing(self, maker: Maker) -> Operands:
        w = self.widths
        return Operands(
            chosen=maker.uniform(w.experts).argsort()[:, : w.top_experts] if self.hashed else None,
            top_experts=w.top_experts,
            scoring=self.scoring,
            normalize=self.scoring != "softmax",
            routed_scale=1.5,
            top_groups=self.groups[0],
            groups=self.groups[1],
            ranked_by=self.ranked_by,
            first_expert=self.held.start if self.held else 0,
            swiglu_limit=self.swiglu_limit,
        )

    def _shifted(self, maker: Maker, pages: Pages) -> Operands:
        shift, context = self.index_shift, max(self.contexts)
        slots = pages.slots([at - shift for at in maker.by_sequence])
        lengths = (maker.lengths - shift).clamp(min=0)
        is_alone = maker.contract is mla.LIGHTNING_INDEXER  # and so has no latent positions
        return (Operands(slots=slots, lengths=lengths) if is_alone else Operands()) | Operands(
            index_slots=slots,
            index_lengths=lengths,
            index_mask=torch.where(maker.uniform(context) < 0.2, -torch.inf, 0.0),
            index_positions=torch.arange(shift, context + shift).repeat(len(self.contexts), 1),
        )

    def _compressors(self, maker: Maker, pages: Pages) -> Operands:
        w, lengths = self.widths, maker.lengths
        entries = Pages(maker, [n // w.rate for n in self.contexts], self.entry_page_size)
        cos, sin = rope_tables(lengths - w.rate, w.rope_dim, interleaved=True)
        return Operands(
            counts=lengths,
            entry_cos=cos,
            entry_sin=sin,
            entry_table=entries.table,
            state_table=pages.table,
            state_lengths=lengths,
            entry_cache=entries.cache(w.kv_rank),
            state_cache=pages.cache(2 * (1 + w.overlap) * w.kv_rank),
            index_entry_cache=entries.cache(w.index_dim),
            index_state_cache=pages.cache(2 * (1 + w.overlap) * w.index_dim),
        )

    def _sizes(self, contract: Contract, is_v4: bool) -> dict[str, int]:
        w, is_head = self.widths, contract.name == "hyper_head"
        head_dim = w.kv_rank if is_v4 else w.plain_dim + w.rope_dim
        return vars(w) | {
            "head_dim": head_dim,
            "q_input": w.q_rank or w.hidden,
            "q_up_width": w.heads * head_dim,
            "kv_down_width": w.kv_rank + (0 if is_v4 else w.rope_dim),
            "kv_up_width": w.heads * (w.plain_dim + w.value_dim),
            "q_width": w.heads * w.value_dim,
            "index_width": w.index_heads * w.index_dim,
            "held": len(self.held or range(w.experts)),
            "2*expert_inner": 2 * w.expert_inner,
            "mixes": w.streams * (1 if is_head else 2 + w.streams),
            "mix_parts": 1 if is_head else 3,
            "streams*hidden": w.streams * w.hidden,
            "group_width": w.heads * head_dim // w.o_groups,
            "pool_width": (1 + w.overlap) * w.kv_rank,
            "index_pool_width": (1 + w.overlap) * w.index_dim,
        }

    def _absent(self, contract: Contract, is_v4: bool) -> list[str]:
        w = self.widths
        starts = {
            ("selected",): "index_cache" in contract.names and not self.reuses,
            ("index_q", "index_k", "index_norm", "index_head", "index_cache"): self.reuses,
            ("q_down",): not w.q_rank,
            ("index_", "selected"): not w.top_k or (is_v4 and not w.rate),
            ("gate_", "up_", "down_"): not w.inner,
            (*attention.COMPRESSOR.split(), *attention.COMPRESSOR_PAGING.split()): not w.rate,
            ("q_down_bias", "kv_down_bias", "o_bias", "attn_norm_", "mlp_norm_"): not self.biases,
            ("choice_bias",): self.scoring == "softmax",
        }
        gone = tuple(start for names, is_gone in starts.items() if is_gone for start in names)
        return [name for name in contract.names if name in SPECS and name.startswith(gone)]
