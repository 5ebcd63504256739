"""Seeded inputs for the ops of DeepSeek and of mixtures of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..contract import Contract
from ..families.deepseek_v4 import attention
from ..operands import SPECS, Kind, Operands
from ..weights import quantize_rows

Named = dict[str, Any]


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
    index_shift: int = 0  # latent positions, such as padding, that the index cache leaves out
    int8: bool = False
    scoring: str = "sigmoid"
    groups: tuple[int, int] = (2, 4)  # the best so many of so many
    hashed: bool = False
    held: range | None = None
    swiglu_limit: float | None = None
    residual: bool = True
    seed: int = 0

    def operands(self, contract: Contract) -> Operands:
        generator = torch.Generator().manual_seed(self.seed)
        is_hyper, is_packed = "streams" in contract.names, "query_starts" in contract.names
        new = self.new_tokens if is_packed and self.new_tokens else (1,) * len(self.contexts)
        pairs = list(zip(self.contexts, new, strict=True))
        positions = [torch.arange(context - n, context) for context, n in pairs]
        named = self._scalars() | self._choices(torch.cat(positions), generator)
        named |= self._paging(positions, is_hyper, generator)
        if is_packed and self.new_tokens:
            named["query_starts"] = torch.tensor([0, *accumulate(new)]).int()
        named |= dict.fromkeys(self._absent(contract))
        sizes = self._sizes(contract) | {"tokens": sum(new)}
        for name in contract.names:
            if (
                name in SPECS
                and name not in named
                and SPECS[name].kind in (Kind.MODEL, Kind.EITHER)
            ):
                shape = [sizes[axis] for axis in SPECS[name].axes.split()]
                named[name] = values = self._values(name, shape, generator)
                if self.int8 and f"{name}_scale" in contract.names:
                    codes, scale = quantize_rows(values.flatten(0, -2))
                    named[name] = codes.to(torch.int8).view(shape)
                    named[f"{name}_scale"] = scale.view(*shape[:-1], 1)
        if contract.name == "lightning_indexer" and self.index_shift:
            named |= {"slots": named["index_slots"], "lengths": named["index_lengths"]}
        return contract.take(Operands.of(named.items()))

    def _scalars(self) -> Named:
        w = self.widths
        return {
            **{name: getattr(w, name) for name in ("heads", "top_k", "top_experts", "window")},
            **{name: vars(self)[name] for name in ("deinterleave", "scoring", "swiglu_limit")},
            **dict(zip(("top_groups", "groups"), self.groups, strict=True)),
            "residual": self.residual,
            "normalize": self.scoring != "softmax",
            "routed_scale": 1.5,
            "first_expert": self.held.start if self.held else 0,
        }

    def _sizes(self, contract: Contract) -> dict[str, int]:
        w, is_hyper = self.widths, "streams" in contract.names
        head_dim = w.kv_rank if is_hyper else w.plain_dim + w.rope_dim
        is_head = contract.name == "hyper_head"
        return vars(w) | {
            "head_dim": head_dim,
            "q_input": w.q_rank or w.hidden,
            "q_up_width": w.heads * head_dim,
            "kv_down_width": w.kv_rank + (0 if is_hyper else w.rope_dim),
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

    def _absent(self, contract: Contract) -> list[str]:
        w, is_hyper = self.widths, "streams" in contract.names
        starts = {
            ("q_down",): not w.q_rank,
            ("index_", "selected"): not w.top_k or (is_hyper and not w.rate),
            ("gate_", "up_", "down_"): not w.inner,
            (*attention.POOL.split(), *attention.POOL_PAGING.split()): not w.rate,
            ("q_down_bias", "kv_down_bias", "o_bias", "attn_norm_", "mlp_norm_"): not self.biases,
            ("choice_bias",): self.scoring == "softmax",
        }
        gone = tuple(start for names, is_gone in starts.items() if is_gone for start in names)
        return [name for name in contract.names if name in SPECS and name.startswith(gone)]

    def _values(self, name: str, shape: list[int], generator: torch.Generator) -> Tensor:
        values = torch.randn(shape, generator=generator)
        if name.endswith("weight"):
            values *= shape[-1] ** -0.5
        elif name.endswith(("norm", "mix_scale", "choice_bias")):
            values = 0.2 * values + (name != "choice_bias")
        return values if self.wide and SPECS[name].kind is Kind.EITHER else values.to(self.dtype)

    def _choices(self, positions: Tensor, generator: torch.Generator) -> Named:
        w, context = self.widths, max(*self.contexts, self.widths.top_k)
        noise = torch.rand(len(positions), context, generator=generator)
        best, selected = noise.masked_fill(torch.arange(context) > positions[:, None], -1).topk(
            w.top_k
        )
        named = {"selected": selected.masked_fill(best < 0, -1).int()}
        if self.hashed:
            order = torch.rand(len(positions), w.experts, generator=generator).argsort()
            named["chosen"] = order[:, : w.top_experts]
        if self.masked:
            mask = torch.randn(len(positions), max(self.contexts), generator=generator)
            named["mask"] = mask.masked_fill(mask < -0.5, -torch.inf)
        return named

    def _tables(self, positions: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
        half = self.widths.rope_dim // 2
        angle = positions[:, None] * 1e4 ** (-torch.arange(half) / half)
        angle = angle.repeat_interleave(2, 1) if interleaved else angle.repeat(1, 2)
        return angle.cos(), angle.sin()

    def _paging(self, positions: list[Tensor], is_hyper: bool, generator: torch.Generator) -> Named:
        w, position = self.widths, torch.cat(positions)
        # V4's window and states lie in rings: block tables that repeat their pages.
        ring = max(w.window, 2 * w.rate) + max(map(len, positions)) if is_hyper else None
        pages = _Pages(self.contexts, self.page_size, ring, self.dtype, generator)
        cos, sin = self._tables(position, is_hyper)
        named = {
            "cos": cos,
            "sin": sin,
            "latent_cache": pages.cache(w.kv_rank),
            "rope_cache": pages.cache(w.rope_dim),
            "index_cache": pages.cache(w.index_dim),
            "slots": pages.slots(positions),
            "block_table": pages.table,
            "lengths": (position + 1).int(),
        }
        if shift := self.index_shift:
            context = max(self.contexts)
            hidden = torch.rand(len(position), context, generator=generator) < 0.2
            named |= {
                "index_slots": pages.slots([at - shift for at in positions]),
                "index_lengths": (position + 1 - shift).clamp(min=0).int(),
                "index_mask": torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf),
                "index_positions": torch.arange(shift, context + shift).repeat(len(positions), 1),
            }
        if is_hyper and w.rate:
            closed = [context // w.rate for context in self.contexts]
            entries = _Pages(closed, self.entry_page_size, None, self.dtype, generator)
            named["entry_cos"], named["entry_sin"] = self._tables(position + 1 - w.rate, True)
            named |= {"entry_table": entries.table, "state_table": pages.table}
            named |= dict.fromkeys(("counts", "state_lengths"), named["lengths"])
            for prefix, width in (("", w.kv_rank), ("index_", w.index_dim)):
                named[f"{prefix}entry_cache"] = entries.cache(width)
                named[f"{prefix}state_cache"] = pages.cache(2 * (1 + w.overlap) * width)
        return named


class _Pages:
    """Pages are shuffled, unused table entries are -1, and unused slots hold NaN."""

    def __init__(
        self,
        contexts: Sequence[int],
        size: int,
        ring: int | None,
        dtype: torch.dtype,
        generator: torch.Generator,
    ) -> None:
        self.size, self.dtype, self.generator = size, dtype, generator
        needed = [max(-(-context // size), 1) for context in contexts]
        own = needed if ring is None else [min(n, -(-ring // size)) for n in needed]
        self.count = sum(own) + 1
        order = torch.randperm(self.count, generator=generator).int()[1:].split(own)
        rows = [pages.repeat(n)[:n] for pages, n in zip(order, needed, strict=True)]
        self.table = torch.nn.utils.rnn.pad_sequence(rows, True, -1)
        self.used = self.slots([torch.arange(context) for context in contexts]).unique().long()

    def slots(self, positions: list[Tensor]) -> Tensor:
        """Of each sequence's positions, with -1 for a negative one."""
        found = [
            (pages[at.clamp(min=0) // self.size] * self.size + at % self.size).where(at >= 0, -1)
            for pages, at in zip(self.table, positions, strict=True)
        ]
        return torch.cat(found).int()

    def cache(self, width: int) -> Tensor:
        flat = torch.full((self.count * self.size, width), torch.nan, dtype=self.dtype)
        flat[self.used] = torch.randn(len(self.used), width, generator=self.generator).to(
            self.dtype
        )
        return flat.unflatten(0, (-1, self.size))
