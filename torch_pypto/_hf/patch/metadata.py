"""Makes a Step: one function for each kind of cache. None waits for a device in a decode step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicSlidingWindowLayer, StaticLayer

from ..._runtime import masks as rows
from ..._runtime import unpaged as indices
from ..._runtime.shared import Shared, upload
from .. import compat
from ..cache import recurrent, rings
from ..cache.layout import LayerLayout
from ..cache.reservation import Reservation
from ..cache.sequences import Placement
from ..families.layer import Layer, Paging
from . import masks
from .plan import Group
from .step import Step


def cos_and_sin(tables: Any) -> Sequence[Tensor]:
    """Of RoPE's tables, which may be one complex tensor with an element for each pair."""
    if isinstance(tables, Tensor):
        return [part.repeat_interleave(2, -1) for part in (tables.real, tables.imag)]
    return tables


@dataclass(frozen=True)
class Tokens:
    """What the decoder gives its layers, of a step's `count` tokens in each of `batch` sequences.

    `tables` are RoPE's. Older transformers also says where in the cache the tokens go.
    """

    batch: int
    count: int
    tables: Any
    ids: Tensor | None
    columns: Tensor | None

    @classmethod
    def of(cls, hidden: Tensor, kwargs: Mapping[str, Any]) -> "Tokens":
        ids, columns = kwargs.get("input_ids"), compat.cache_position(kwargs)
        ids = None if ids is None else ids.flatten()
        return cls(hidden.shape[0], hidden.shape[1], kwargs["position_embeddings"], ids, columns)

    def rope(self, layer: Layer) -> list[Tensor]:
        """cos and sin, as the layer's ops take them."""
        if layer.expert_table is not None and self.ids is None:
            raise ValueError("this model chooses experts by token id, and so needs input_ids")
        tables = cos_and_sin(self.tables if layer.rope is None else self.tables[layer.rope])
        if layer.halves_of_rope:
            tables = [torch.cat([each[..., : layer.rope_dim // 2]] * 2, -1) for each in tables]
        tables = [each.float().expand(self.batch, self.count, -1) for each in tables]
        return [each.flatten(0, 1).to(layer.layout.device) for each in tables]


def _whole(mask: rows.Rows | None) -> Tensor | rows.Rows | None:
    if mask is None or (not torch.compiler.is_compiling() and mask.is_large):
        return mask
    return mask.whole()


def _factors(mask: Tensor | None, device: torch.device) -> Tensor | None:
    """A recurrent layer's `token_mask`, of a mask [batch, count]."""
    return None if mask is None else mask.to(device, torch.float32).flatten()


def _recurrent(tokens: Tokens, sources: Tensor, targets: Tensor, factors: Tensor | None) -> Paging:
    starts = None
    if tokens.count > 1:
        starts = indices.query_starts(tokens.batch, tokens.count, sources.device)
    return Paging(query_starts=starts, states_from=sources, states_to=targets, token_mask=factors)


def paged_masks(
    groups: Sequence[Group],
    placed: Placement,
    given: Tensor | None,
    shown: Tensor | None,
    context: int,
) -> list[Any]:
    """One for each group. `given` is the decoder's mask. `shown` may hide more than the padding."""
    return [
        _factors(masks.of_tokens(given, placed.tokens), layer.layout.device)
        if layer.layout.states
        else _whole(masks.over_pages(placed, shown, window, context, layer.layout.device))
        for layer, window, _ in groups
    ]


def paged(
    groups: Sequence[Group],
    tokens: Tokens,
    reservation: Reservation,
    placed: Placement,
    group_masks: Sequence[Any],
    rope: Any,
) -> Step:
    """On a PagedCache. `placed` is the reservation's placement, or the same on the device."""
    table, size = placed.block_table, reservation.sequences.pool.page_size

    def starts(device: torch.device) -> Tensor | None:
        return (
            indices.query_starts(tokens.batch, tokens.count, device) if tokens.count > 1 else None
        )

    pagings = []
    for (layer, window, _), mask in zip(groups, group_masks, strict=True):
        device, slots, own_table, lengths = layer.layout.device, placed.slots, table, placed.lengths
        if placed.states_from is not None and placed.states_to is not None and layer.layout.states:
            states = upload(placed.states_from, device), upload(placed.states_to, device)
            pagings.append(_recurrent(tokens, *states, mask))
            continue
        if layer.layout.window:
            ring = rings.capacity(layer.layout.specs[0].history, tokens.count)
            slots, own_table = rings.slots_and_table(placed, ring, table.shape[1] * size)
        elif layer.layout.needs_pages:  # an indexer chooses nothing for padding
            lengths = lengths.where(slots >= 0, 0)
        slots, own_table, lengths = (upload(x, device) for x in (slots, own_table, lengths))
        cos, sin = tokens.rope(layer)
        paging = Paging(cos, sin, slots, own_table, lengths, starts(device), mask, window)
        if layer.rate:
            counts = upload(placed.lengths.where(placed.slots >= 0, 0), device)
            like = cos.new_empty(0, dtype=layer.layout.dtype)
            cos, sin = rope(like, (counts - layer.rate).clamp(min=0)[None], layer.rope)
            entries = cos[0].float(), sin[0].float(), upload(table, device)
            paging = Paging(*paging[:8], counts, *entries, own_table, lengths)
        pagings.append(paging)
    on_host = reservation.placement.lengths
    shared = [Shared(on_host, starts(on_host.device), mask_only_hides=True) for _ in groups]
    return Step(pagings, shared, reservation, tokens.ids, reservation.sequences.pool.lock)


class _UnpagedWriter:
    """`update` appends zeros, and returns the memory that an op then writes to."""

    def __init__(self, cache: Any, tokens: Tokens) -> None:
        self._cache, self._tokens = cache, tokens
        self._before: dict[int, dict[str, Any] | None] = {}

    def _states(self, index: int, layout: LayerLayout) -> list[Tensor]:
        if self._cache is None:
            return recurrent.zeros(layout, self._tokens.batch)
        layer = self._cache.layers[index]
        if not layer.is_conv_states_initialized[0]:
            layer.lazy_initialization(*recurrent.zeros(layout, self._tokens.batch))
        held = recurrent.tensors(layer)
        if held[0].shape[0] != self._tokens.batch:
            raise ValueError(
                f"the cache holds {len(held[0])} sequences, and the batch has {self._tokens.batch}"
            )
        return held

    def open(self, index: int, layout: LayerLayout) -> list[Tensor]:
        if layout.states:
            return self._states(index, layout)
        zero = torch.zeros((), dtype=layout.dtype, device=layout.device)
        batch, count = self._tokens.batch, self._tokens.count
        blanks = [zero.expand(batch, each.heads or 1, count, each.width) for each in layout.specs]
        if self._cache is None:
            held = [each.clone(memory_format=torch.contiguous_format) for each in blanks]
        else:
            layer = compat.cache_layer(self._cache, index)
            is_cut = type(layer) is DynamicSlidingWindowLayer and not torch.compiler.is_compiling()
            before = dict(vars(layer)) if is_cut else None
            held = compat.update(self._cache, blanks, index, self._tokens.columns)
            self._before[index] = before
        pairs = zip(layout.specs, held, strict=True)
        return [x.transpose(1, 2) if spec.heads else x[:, 0] for spec, x in pairs]

    def close(self, index: int) -> None:
        self._before.pop(index, None)
        if type(layer := compat.cache_layer(self._cache, index)) is recurrent.LAYER:
            recurrent.count(layer, self._tokens.count)

    def abandon(self) -> None:
        for index, before in self._before.items():
            layer = self._cache.layers[index]
            if before is not None:
                vars(layer).update(before)
            elif hasattr(layer, "crop"):
                layer.crop(-self._tokens.count)


def _count(held: Any, device: torch.device) -> Tensor | int:
    """The tokens in a static cache layer."""
    count = held.get_seq_length()
    return count.to(device) if isinstance(count, Tensor) else count


def _places(held: Any, tokens: Tokens, size: int, device: torch.device) -> Tensor:
    """Where a cache layer that gives `size` keys puts the step's tokens."""
    if type(held) is not StaticLayer:
        return torch.arange(size - tokens.count, size, device=device)
    if tokens.columns is None:
        return torch.arange(tokens.count, device=device) + held.get_seq_length()
    return tokens.columns.to(device)


def unpaged(
    groups: Sequence[Group],
    tokens: Tokens,
    cache: Any,
    mask: masks.Columns | Sequence[Any],
    layers: Sequence[Layer] = (),
) -> Step:
    """On transformers' dynamic or static cache, or on none. Each sequence is one page.

    `mask` is what the decoder was given, or else what it gives the attention of each group.
    `layers` are all the model's, in a step that runs more than one.
    """
    batch, count, pagings = tokens.batch, tokens.count, []
    static = [x for x in getattr(cache, "layers", ()) if type(x) is StaticLayer][:1]
    is_counted = compat.COUNTS_STATIC and len(static) > 0
    for i, (layer, window, _) in enumerate(groups):
        device, held = layer.layout.device, compat.cache_layer(cache, layer.index)
        if layer.layout.states:
            slots = indices.block_table(batch, device)
            is_new = held is None or not held.has_previous_state[0]
            sources = torch.full_like(slots[:, 0], -1) if is_new else slots[:, 0]
            is_decoders = isinstance(mask, masks.Columns)
            factors = masks.of_tokens(mask[0], count) if is_decoders else mask[i]
            pagings.append(_recurrent(tokens, sources, slots, _factors(factors, device)))
            continue
        size, first = (count, 0) if held is None else compat.mask_sizes(held, count)
        places = _places(held, tokens, size, device)
        if isinstance(mask, masks.Columns):
            own = places if tokens.columns is None else tokens.columns.to(device) - first
            if is_counted and layer.index:  # transformers makes all masks by the first one's count
                own = torch.arange(count, device=device) + _count(cache.layers[0], device)
            lengths, seen = masks.over_columns(mask, layer, batch, own, size, first, window)
        else:
            lengths, seen = masks.given(mask[i], layer, batch, count, size)
            window = 0
        whole = _whole(seen)
        if lengths is None:  # the mask says it all
            window = 0
            lengths = indices.masked_lengths(whole) if isinstance(whole, Tensor) else None
        cos, sin = tokens.rope(layer)
        slots = indices.slots_at(places, batch, size)
        table = indices.block_table(batch, device)
        starts = None if count == 1 else indices.query_starts(batch, count, device)
        pagings.append(Paging(cos, sin, slots, table, lengths, starts, whole, window))
    apart = None
    if is_counted and layers:  # a device's counts cannot be compared without waiting
        size, device = static[0].max_cache_len, layers[0].layout.device
        firsts = indices.slots_from(0, count, batch, size, device)
        apart = [
            firsts.to(x.layout.device) + _count(cache.layers[x.index], x.layout.device)
            for x in layers
        ]
    return Step(pagings, [Shared() for _ in groups], _UnpagedWriter(cache, tokens), slots=apart)


class _BatchingWriter:
    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def open(self, index: int, layout: LayerLayout) -> Sequence[Tensor]:
        return compat.batching_allocator(self._cache, index).get_cache_for_block_table(index)

    def close(self, index: int) -> None:
        """transformers keeps count."""

    def abandon(self) -> None:
        """The requests fail."""


def batching(
    groups: Sequence[Group], tokens: Tokens, cache: Any, kwargs: Mapping[str, Any]
) -> Step:
    """On the pages of `generate_batch`. `kwargs` describe the requests in the step's one row."""
    pagings = []
    for layer, _, _ in groups:
        allocator = compat.batching_allocator(cache, layer.index)
        size, kind = allocator.tokens_per_page, allocator.layer_type
        slots, read = (kwargs[name][allocator.index] for name in ("write_index", "read_index"))
        read = read if read.numel() else slots  # no request has a past
        starts, key_starts = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"][kind]
        firsts = torch.arange(0, kwargs["max_length_k"][kind], size, device=read.device)
        table = read[(key_starts[:-1, None] + firsts).clamp(max=len(read) - 1)] // size

        # Tokens past the last request only pad the batch to a fixed size, and see nothing.
        token = torch.arange(tokens.count, device=read.device)
        request = (token[:, None] >= starts[1:-1]).sum(1)
        remaining = starts[1:][request] - token
        lengths = (key_starts.diff()[request] - remaining + 1) * (remaining > 0)
        if kwargs["max_length_q"] == 1 and len(table) == tokens.count:
            starts = None
        else:
            starts = torch.cat([starts[:-1], starts.new_full((1,), tokens.count)])
        cos, sin = tokens.rope(layer)
        pagings.append(Paging(cos, sin, slots, table, lengths, starts))
    return Step(pagings, [Shared() for _ in groups], _BatchingWriter(cache))
