"""Between pages and transformers' own dynamic cache layers."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import cache_utils
from transformers.cache_utils import DynamicLayer

from . import rings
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


def _layer(sequences: Sequences, index: int, extent: _Extent) -> Any:
    layout = sequences.pool.layout[index]
    if layout.window:
        return _windowed(sequences, index, extent)
    layer: Any = DynamicLayer() if len(layout.specs) == 2 else cache_utils.DynamicCompressedLayer()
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


def _tensors(layer: Any) -> list[Tensor]:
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
        found, own = _tensors(layer), _tensors(_layer(sequences, index, _extent(sequences, index)))
        found = [each[:, :, :columns] for each in found] if layout.is_keys_and_values else found
        if len(found) != len(own) or not all(map(_are_same, found, own)):
            return False
    return True


def layout_of(layers: list[Any], preferred: Layout) -> Layout | None:
    """How pages would hold these layers, or None if they cannot. That is `preferred` if it fits."""
    if not all(type(each) is DynamicLayer and each.get_seq_length() for each in layers):
        return None
    pairs = [(each.keys, each.values) for each in layers]
    if len({(x.dim(), *x.shape[::2]) for pair in pairs for x in pair}) != 1:
        return None
    if any((k.dtype, k.device) != (v.dtype, v.device) for k, v in pairs):
        return None
    found = tuple(
        LayerLayout(
            (CacheSpec("", *k.shape[1::2]), CacheSpec("", *v.shape[1::2])), k.dtype, k.device
        )
        for k, v in pairs
    )
    unnamed = tuple(
        replace(each, specs=tuple(s._replace(name="", heads=s.heads or 1) for s in each.specs))
        for each in preferred
    )
    return preferred if found == unnamed else found


@torch.no_grad()
def append(layers: list[Any], sequences: Sequences, real: Tensor | None) -> None:
    """Writes the columns that the pages lack. `real` says which of the first are not padding."""
    start, (batch, _, stop, _) = sequences.columns, layers[0].keys.shape
    new = None if real is None else F.pad(real, (0, stop - real.shape[1]), value=True)[:, start:]
    placed = sequences.place(batch, stop - start, None if new is None or new.all() else new)
    (tokens,) = (placed.slots >= 0).nonzero(as_tuple=True)
    slots = placed.slots[tokens].long()
    for index, layer in enumerate(layers):
        for held, pages in zip(_tensors(layer), sequences.pool.pages(index), strict=True):
            pages.flatten(0, 1)[slots] = held[:, :, start:].transpose(1, 2).flatten(0, 1)[tokens]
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
    pool.size = len(filled)
    for index, layer in enumerate(pool.layout if filled else ()):
        pool.layers[index] = [pages[[*filled]] for pages in sequences.pool.pages(index)]
        for spec, pages in zip(layer.paged, pool.layers[index], strict=True):
            is_spare = torch.arange(size // spec.rate, device="cpu") >= counts[:, None] // spec.rate
            pages[is_spare.to(pages.device)] = 0
    other.adopt(sequences, range(len(tables)))
    other.tables = [[renamed[page] for page in table] for table in tables]
    for held in other.rings.values():
        count = held[0].shape[1] - (sequences.peak - sequences.columns)
        held[:] = [rings.latest(ring, sequences.totals, count, ring.shape[1]) for ring in held]
    return other
