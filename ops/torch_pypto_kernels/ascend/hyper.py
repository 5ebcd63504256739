"""The kernels of DeepSeek V4.

Whatever reads a cache that the call writes waits behind a barrier. The query's large projection is
queued last before attention's barrier, so that it runs beside the compressor or the indexer.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import pypto
from pypto import DT_FP32, Tensor

from ..selection import SELECTED_STRETCH
from ..spec import KernelSpec
from . import cache, stream_tiles, tiles
from .compressor import Compressor, compress
from .experts import mixture, with_shared
from .indexer import Index, Label, select
from .latent_pieces import project_narrow
from .paged_rows import Selection, after_earlier_work, reshaped
from .pieces import Projection, normed_input, project, round_like, widen
from .sparse import Entries, HeadRows, attend
from .streams import Connection
from .tails import Tail
from .tensors import Columns, Rows, Tensors, chunks


def _stage(
    t: Tensors, spec: KernelSpec, name: str, work: Callable[[Rows], None], barrier: bool = False
) -> None:
    for rows in chunks(t.streams.shape[0], spec.rows, name, barrier):
        pypto.set_semantic_label(name)
        work(rows)


def _prolog(
    t: Tensors,
    spec: KernelSpec,
    connection: Connection,
    compressors: Sequence[Compressor],
    low: Tensor,
    index: Index | None,
    rows: Rows,
) -> None:
    """Writes the window's row, the compressors' states, the query's low rank and index weights."""
    normed = connection.read(rows)
    pypto.set_semantic_label("prolog")
    names = ["q_down", "kv_down", *(name for each in compressors for name in each.projections)]
    if index is not None and t.index_head_weight.dtype == t.streams.dtype:
        names.append("index_head")
    y = dict(zip(names, project(normed, *(Projection.named(t, n) for n in names)), strict=True))
    rows.store(round_like(normed_input(y["q_down"], t.q_down_norm, spec.eps), low), low)
    width = t.latent_cache.shape[1]
    gain = pypto.view(t.kv_norm, [1, width], [after_earlier_work(t), 0])
    row = Tail.of(t, rows).turn(normed_input(y["kv_down"], gain, spec.eps))
    cache.write(t.latent_cache, rows.of(t.slots), row)
    for each in compressors:
        each.keep(rows.of(t.state_slots), *(y[name] for name in each.projections))
    if index is not None and "index_head" in y:
        rows.store(y["index_head"], index.weights)
    elif index is not None:
        rows.store(project_narrow(normed, t.index_head_weight, t.streams), index.weights)


def _queries(
    t: Tensors, name: str, width: int, eps: float | None, low: Tensor, out: Tensor, rows: Rows
) -> None:
    """Heads of `width`, which are normalised where there is an `eps`."""
    tiles.for_columns(rows.size, width)
    stream_tiles.for_whole_heads(rows.size, low.shape[1], width)
    y = pypto.matmul(rows.of(low), Projection.named(t, name).weight, DT_FP32, b_trans=True)
    for first in range(0, y.shape[1], width):
        head = pypto.view(y, [rows.size, width], [0, first])
        if eps is not None:
            head /= pypto.sqrt(pypto.sum(head * head, dim=-1, keepdim=True) * (1.0 / width) + eps)
        Tail.of(t, rows).store(head, rows.first, first, out)


def _index(t: Tensors, spec: KernelSpec) -> Index:
    return Index(
        query=t.index_query,
        weights=t.index_weights,
        cache=t.index_entry_cache,
        rows=t.entry_rows,
        whole_tiles=spec.whole_tiles,
        lengths=t.closed,
        mask=None,
    )


def _chosen_entries(t: Tensors, spec: KernelSpec, index: Index, low: Tensor) -> Entries:
    width = index.cache.shape[1]
    _stage(t, spec, "index_query", partial(_queries, t, "index_q", width, None, low, index.query))
    selection = Selection(t.selected_rows, t.selected_bias)
    select(t, spec, index, [Label(t.entry_rows)], selection.store)
    return Entries(selection.rows, True, spec.top_k, min(selection.rows.shape[1], SELECTED_STRETCH))


def _groups(t: Tensors, groups: int, attended: Columns, out: Tensor, rows: Rows) -> None:
    """Each group of heads goes through its own rows of `o_down_weight`."""
    ranks, depth = t.o_down_weight.shape
    rank = ranks // groups
    each = tiles.columns_for(rows.size, [rank] * groups)
    tiles.for_columns(rows.size, each)
    tiles.for_projection(rows.size, depth, each)
    for group in range(groups):
        x = attended(rows, group * depth, depth)
        y = pypto.matmul(x, Rows(group * rank, rank).of(t.o_down_weight), out.dtype, b_trans=True)
        pypto.assemble(y, [rows.first, group * rank], out)


def _output(t: Tensors, connection: Connection, low: Tensor, rows: Rows) -> None:
    connection.write(rows, *project(rows.of(low), Projection.named(t, "o_up")))


def hyper_attention(t: Tensors, spec: KernelSpec) -> None:
    tokens, width = t.streams.shape[0], t.latent_cache.shape[1]
    by_head, groups = [tokens * spec.heads, width], spec.heads * width // t.o_down_weight.shape[1]
    low, query, mixed = (
        t.low_query,
        t.query,
        HeadRows.of(t.mixed, spec.heads, math.gcd(groups, spec.heads)),
    )
    compressors, index = Compressor.all_of(t, spec), _index(t, spec) if spec.top_k else None

    connection, entries = Connection(t, spec), None
    _stage(t, spec, "prolog", partial(_prolog, t, spec, connection, compressors, low, index))
    if compressors:
        compress(t, compressors, spec.eps)
        entries = Entries(t.entry_rows, False, t.entry_rows.shape[1], stream_tiles.ENTRY_STRETCH)
    if index is not None:
        entries = _chosen_entries(t, spec, index, low)
    _stage(t, spec, "query", partial(_queries, t, "q_up", width, spec.eps, low, query))
    connection.carry()
    attend(t, spec, reshaped(query, by_head, "query_heads", barrier=True), entries, mixed)
    attended = mixed.by_token("attended")
    _stage(t, spec, "groups", partial(_groups, t, groups, attended, t.low_output))
    # In one function, PyPTO hands a narrow product to the next within a core, and spoils it.
    _stage(t, spec, "output", partial(_output, t, connection, t.low_output), barrier=True)


def hyper_moe(t: Tensors, spec: KernelSpec) -> None:
    connection = Connection(t, spec)
    connection.carry()
    mixture(t, spec, t.streams, lambda rows: (connection.read(rows), None), connection.write)


def hyper_moe_block(t: Tensors, spec: KernelSpec) -> None:
    connection = Connection(t, spec)

    def store(rows: Rows, y: Tensor) -> None:
        rows.store(y + 0.0, t.out)

    mixture(t, spec, t.streams, lambda rows: (connection.read(rows), None), store)


def hyper_mlp_block(t: Tensors, spec: KernelSpec) -> None:
    connection, routing = Connection(t, spec), spec.routing
    assert routing is not None

    def block(rows: Rows) -> None:
        rows.store(with_shared(t, routing, connection.read(rows), None), t.out)

    _stage(t, spec, "mlp", block)


def hyper_write(t: Tensors, spec: KernelSpec) -> None:
    connection = Connection(t, spec)

    def write(rows: Rows) -> None:
        tiles.for_whole_rows(t.hidden.shape[1])
        connection.write(rows, widen(rows.of(t.hidden)))

    connection.carry()
    _stage(t, spec, "write", write, barrier=True)


def hyper_head(t: Tensors, spec: KernelSpec) -> None:
    connection = Connection(t, spec)
    _stage(
        t, spec, "head", lambda rows: rows.store(round_like(connection.read(rows), t.out), t.out)
    )


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "hyper_attention": hyper_attention,
    "hyper_moe": hyper_moe,
    "hyper_moe_block": hyper_moe_block,
    "hyper_mlp_block": hyper_mlp_block,
    "hyper_write": hyper_write,
    "hyper_head": hyper_head,
}
