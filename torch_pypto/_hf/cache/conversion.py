"""Between pages and transformers' own dynamic cache layers."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer

from . import recurrent, rings
from .layout import CacheSpec, LayerLayout, Layout
from .pool import PagePool
from .reservation import Reservation
from .sequences import Sequences


class _Extent(NamedTuple):
    """How much one layer holds. Within a step, that differs between layers."""

    columns: int
    real: Tensor | None
    totals: list[int]
    rings: list[Tensor]


def _rows(sequences: Sequences, pages: Tensor, extent: _Extent, rate: int = 1) -> Tensor:
    """[batch, rows, heads, width]: what each sequence has in the pages, and then zeros."""
    out = pages.new_zeros(len(extent.totals), -(-extent.columns // rate), *pages.shape[2:])
    for row, (table, total) in enumerate(zip(sequences.tables, extent.totals, strict=True)):
        out[row, : total // rate] = pages[table].flatten(0, 1)[: total // rate]
    return out


def _at(rows: Tensor, positions: Tensor, is_there: Tensor) -> Tensor:
    """rows: [batch, size, ...], which positions go round. The others: [batch, n], on the host."""
    sequences = torch.arange(len(rows), device=rows.device)[:, None]
    found = rows[sequences, (positions % rows.shape[1]).to(rows.device)]
    found[~is_there.to(rows.device)] = 0
    return found


def _by_column(rows: Tensor, extent: _Extent, first: int = 0) -> Tensor:
    """[batch, columns from `first`, ...], with zeros for padding."""
    real = extent.real
    if real is None and rows.shape[1] == extent.columns and not first:
        return rows
    if real is None:
        real = torch.ones(len(rows), extent.columns, dtype=torch.bool, device="cpu")
    return _at(rows, real.cumsum(1)[:, first:] - 1, real[:, first:])


def _tail(states: Tensor, entries: CacheSpec, extent: _Extent) -> Tensor:
    """The pooling inputs of the open group, after those of the one before where groups overlap."""
    groups, totals = (
        states.shape[2] // (2 * entries.width),
        torch.tensor(extent.totals, device="cpu")[:, None],
    )
    first = (totals // entries.rate + 1 - groups) * entries.rate
    positions = first + torch.arange(groups * entries.rate, device="cpu")
    return _at(states, positions, (positions >= 0) & (positions < totals))


def _holding(layer: Any, keys: Tensor, values: Tensor) -> Any:
    """keys, values: [batch, columns, heads, width]"""
    layer.update(*(each[:, :0].transpose(1, 2) for each in (keys, values)))
    layer.keys, layer.values = (each.transpose(1, 2).contiguous() for each in (keys, values))
    return layer


def _windowed(sequences: Sequences, index: int, extent: _Extent) -> Any:
    layout, pages = sequences.pool.layout[index], sequences.pool.pages(index)
    kind: Any = cache_utils.DynamicSlidingWindowLayer
    kind = cache_utils.DynamicSlidingWindowCompressedLayer if pages else kind
    layer = kind(sliding_window=layout.window)
    if not extent.columns:
        return layer
    first = max(extent.columns - layout.window + 1, 0)
    keys = _by_column(extent.rings[0], extent, first)[:, :, None]
    _holding(layer, keys, keys.clone()).cumulative_length = extent.columns
    parts = zip(("compressor", "indexer"), layout.paged, pages, extent.rings[1:], strict=False)
    for name, spec, entries, states in parts:
        layer.compressed_states[name] = _rows(sequences, entries, extent, spec.rate)[:, :, 0]
        layer.compression_tails[name] = _tail(states, spec, extent)
    return layer


def _recurrent(sequences: Sequences, index: int, columns: int) -> Any:
    """With the earlier states that are kept, as far back as none is missing."""
    if not columns:
        return recurrent.LAYER()
    first = columns
    while first - 1 in sequences.states:
        first -= 1
    held = sequences.pool.pages(index)
    states = [[each[sequences.states[n]] for each in held] for n in range(first, columns + 1)]
    return recurrent.holding(states, columns)


def _layer(sequences: Sequences, index: int, extent: _Extent) -> Any:
    layout = sequences.pool.layout[index]
    if layout.states:
        return _recurrent(sequences, index, extent.columns)
    if layout.window:
        return _windowed(sequences, index, extent)
    # A layer that reuses an earlier indexer's choice is of the first one's class.
    is_indexed = layout.needs_pages or sequences.pool.layout[0].needs_pages
    layer: Any = cache_utils.DynamicCompressedLayer() if is_indexed else DynamicLayer()
    if not extent.columns:
        return layer
    keys, values, *indexed = (_rows(sequences, x, extent) for x in sequences.pool.pages(index))
    for rows in indexed:
        layer.compressed_states["indexer"] = rows[:, :, 0]
    return _holding(layer, _by_column(keys, extent), _by_column(values, extent))


def _extent(sequences: Sequences, index: int, step: Reservation | None = None) -> _Extent:
    if step is None or index not in step.written:
        held = sequences.rings.get(index, [])
        return _Extent(sequences.columns, sequences.real, sequences.totals, held)
    placed = step.placement
    columns = sequences.columns + placed.tokens
    return _Extent(columns, placed.real, placed.totals, step.rings.get(index, []))


def to_layers(sequences: Sequences, step: Reservation | None = None) -> list[Any]:
    """Copies of all that the pages hold, with what `step` has written so far."""
    with torch.inference_mode(False), torch.no_grad():  # they may outlive the mode
        indices = range(len(sequences.pool.layout))
        return [_layer(sequences, index, _extent(sequences, index, step)) for index in indices]


def tensors(layer: Any) -> list[Tensor]:
    if type(layer) is recurrent.LAYER:
        return recurrent.tensors(layer)
    more = (vars(layer).get(name, {}) for name in ("compressed_states", "compression_tails"))
    return [layer.keys, layer.values, *(tensor for each in more for tensor in each.values())]


def _are_same(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


def begins_with(layers: list[Any], sequences: Sequences) -> bool:
    """Whether the layers still hold what the pages do. Plain ones may hold more after it."""
    columns = sequences.columns
    if len(layers) != len(sequences.pool.layout) or not columns:
        return False
    for index, (layer, layout) in enumerate(zip(layers, sequences.pool.layout, strict=True)):
        length = layer.get_seq_length()
        if length < columns or (length > columns and not layout.is_keys_and_values):
            return False
        found, own = tensors(layer), tensors(_layer(sequences, index, _extent(sequences, index)))
        found = [each[:, :, :columns] for each in found] if layout.is_keys_and_values else found
        if len(found) != len(own) or not all(map(_are_same, found, own)):
            return False
    return True


def _layout_of(layer: Any) -> LayerLayout | None:
    if type(layer) is recurrent.LAYER:
        return recurrent.layout_of(layer)
    keys, values = layer.keys, layer.values
    if type(layer) is not DynamicLayer or keys.dim() != 4 or values.dim() != 4:
        return None
    if (keys.dtype, keys.device, keys.shape[::2]) != (
        values.dtype,
        values.device,
        values.shape[::2],
    ):
        return None
    specs = tuple(CacheSpec("", *each.shape[1::2]) for each in (keys, values))
    return LayerLayout(specs, keys.dtype, keys.device)


def unnamed(layout: LayerLayout) -> LayerLayout:
    """What transformers' layer shows of it."""
    specs = tuple(spec._replace(name="", heads=spec.heads or 1) for spec in layout.specs)
    states = tuple(spec._replace(name="") for spec in layout.states)
    return replace(layout, specs=specs, states=states, rank=0)


def layout_of(layers: list[Any], preferred: Layout) -> Layout | None:
    """How pages would hold these layers, or None if they cannot. That is `preferred` if it fits."""
    lengths = {int(each.get_seq_length()) for each in layers}
    if len(lengths) != 1 or 0 in lengths:
        return None
    found = tuple(filter(None, map(_layout_of, layers)))
    if len(found) != len(layers) or len({len(x) for each in layers for x in tensors(each)}) != 1:
        return None
    return preferred if found == tuple(map(unnamed, preferred)) else found


@torch.no_grad()
def append(layers: list[Any], sequences: Sequences, real: Tensor | None) -> None:
    """Writes the columns that the pages lack. `real` says which of the first are not padding."""
    start, stop = sequences.columns, int(layers[0].get_seq_length())
    batch = len(tensors(layers[0])[0])
    new = None if real is None else F.pad(real, (0, stop - real.shape[1]), value=True)[:, start:]
    placed = sequences.place(batch, stop - start, None if new is None or new.all() else new)
    (tokens,) = (placed.slots >= 0).nonzero(as_tuple=True)
    slots = placed.slots[tokens].long()
    for index, layer in enumerate(layers):
        for held, pages in zip(tensors(layer), sequences.pool.pages(index), strict=True):
            if type(layer) is recurrent.LAYER:
                pages[sequences.states[stop]] = held
            else:
                rows = held[:, :, start:].transpose(1, 2).flatten(0, 1)
                pages.flatten(0, 1)[slots] = rows[tokens]
    sequences.commit(placed)


def alone(sequences: Sequences) -> Sequences:
    """A copy in a pool of its own, which holds zeros wherever it does not hold these tokens."""
    pool = PagePool(sequences.pool.page_size, sequences.pool.max_pages)
    pool.open(sequences.pool.layout)
    other, size = Sequences(pool), pool.page_size
    filled: dict[int, int] = {}
    tables = [
        table[: -(-total // size)]
        for table, total in zip(sequences.tables, sequences.totals, strict=True)
    ]
    for table, total in zip(tables, sequences.totals, strict=True):
        for place, page in enumerate(table):
            filled[page] = max(filled.get(page, 0), total - place * size)
    counts, renamed = (
        torch.tensor([*filled.values()], device="cpu"),
        {page: i for i, page in enumerate(filled)},
    )
    slots = sequences.states.get(sequences.columns, [])
    pool.size, pool.slots = len(filled), len(slots)
    for index, layer in enumerate(pool.layout if sequences.columns else ()):
        kept = slots if layer.states else [*filled]
        pool.layers[index] = [pages[kept] for pages in sequences.pool.pages(index)]
        for spec, pages in zip(layer.paged, pool.layers[index], strict=False):
            is_spare = torch.arange(size // spec.rate, device="cpu") >= counts[:, None] // spec.rate
            pages[is_spare.to(pages.device)] = 0
    other.adopt(sequences, range(len(tables)))
    other.tables = [[renamed[page] for page in table] for table in tables]
    other.states = {sequences.columns: [*range(len(slots))]} if slots else {}
    for held in other.rings.values():
        count = held[0].shape[1] - (sequences.peak - sequences.columns)
        held[:] = [rings.latest(ring, sequences.totals, count, ring.shape[1]) for ring in held]
    return other
