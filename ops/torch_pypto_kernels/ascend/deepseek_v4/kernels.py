"""The kernels of DeepSeek V4.

Whatever reads a cache that the call writes waits behind a barrier. The query's large projection is
queued after the compressor's barrier, so that it runs beside the compressor.
"""

from collections.abc import Callable, Sequence
from functools import partial

import pypto
from pypto import Tensor

from ..mla.indexer import Index, Payload, select
from ..moe.experts import mixture, with_shared
from ..pieces import cache, tiles
from ..pieces.matrices import multiply
from ..pieces.paged_rows import Selection
from ..pieces.projections import Input, Weight, apply, project, project_narrow
from ..pieces.rowwise import normed_input, round_like, widen
from ..pieces.tensors import Columns, Rows, Tensors, after_earlier_work, chunks, reshaped
from ..selection import SELECTED_CHUNK
from . import stream_tiles
from .attention import Entries, HeadRows, attend
from .compressor import Compressor, compress
from .rope import PartialRope
from .spec import V4Spec, head_parts
from .streams import Connection


def _stage(
    t: Tensors, spec: V4Spec, name: str, work: Callable[[Rows], None], barrier: bool = False
) -> None:
    for rows in chunks(t.streams.shape[0], spec.rows, name, barrier):
        pypto.set_semantic_label(name)
        work(rows)


def _prolog(
    t: Tensors,
    spec: V4Spec,
    connection: Connection,
    compressors: Sequence[Compressor],
    low: Tensor,
    index: Index | None,
    rows: Rows,
) -> None:
    """Writes the window's row, the compressors' states, the query's low rank and index weights."""
    normed = connection.read(rows)
    pypto.set_semantic_label("prolog")
    weights = [t.q_down, t.kv_down, *(x for each in compressors for x in (each.kv, each.gate))]
    weights += [] if index is None else [t.index_head]
    # An fp32 weight needs other tiles than the rest.
    narrow = [each.values.dtype == pypto.DT_FP32 for each in weights]
    usual = iter(
        project(normed, *(x for x, apart in zip(weights, narrow, strict=True) if not apart))
    )
    with tiles.kept():
        q, kv, *rest = (
            project_narrow(normed, x) if apart else next(usual)
            for x, apart in zip(weights, narrow, strict=True)
        )
    rows.store(round_like(normed_input(q, t.q_down_norm, spec.eps), low), low)
    width = t.latent_cache.shape[1]
    gain = pypto.view(t.kv_norm, [1, width], [after_earlier_work(t), 0])
    row = PartialRope.of(t, rows).turn(normed_input(kv, gain, spec.eps))
    cache.write(t.latent_cache, rows.of(t.slots), row)
    for place, each in enumerate(compressors):
        each.keep(rows.of(t.state_slots), rest[2 * place], rest[2 * place + 1])
    if index is not None:
        rows.store(rest[-1], index.weights)


def _queries(
    t: Tensors, weight: Weight, width: int, eps: float | None, low: Tensor, out: Tensor, rows: Rows
) -> None:
    """Heads of `width`, which are normalised where there is an `eps`."""
    tiles.for_columns(rows.size, width)
    x = Input.of(rows.of(low), weight)
    columns = stream_tiles.columns_for_heads(rows.size, width)
    tiles.join_vector_tasks(columns // width)
    y = apply(x, weight, columns)
    for first in range(0, y.shape[1], width):
        head = pypto.view(y, [rows.size, width], [0, first])
        if eps is not None:
            head /= pypto.sqrt(pypto.sum(head * head, dim=-1, keepdim=True) * (1.0 / width) + eps)
        PartialRope.of(t, rows).store(head, rows.first, first, out)


def _index(t: Tensors, spec: V4Spec) -> Index:
    return Index(
        query=t.index_query,
        weights=t.index_weights,
        cache=t.index_entry_cache,
        rows=t.entry_rows,
        whole_tiles=spec.whole_tiles,
        lengths=t.closed,
        mask=None,
    )


def _chosen_entries(t: Tensors, spec: V4Spec, index: Index) -> Entries:
    selection = Selection(t.selected_rows, t.selected_bias)
    select(t, spec, index, [Payload(t.entry_rows)], selection.store)
    return Entries(selection.rows, True, spec.top_k, min(selection.rows.shape[1], SELECTED_CHUNK))


def _groups(t: Tensors, groups: int, attended: Columns, out: Tensor, rows: Rows) -> None:
    """Each group of heads goes through its own outputs of `o_down`."""
    rank, depth = t.o_down.outputs // groups, t.o_down.inputs
    columns = tiles.columns_for(rows.size, [rank] * groups)
    tiles.for_columns(rows.size, columns)
    for group in range(groups):
        x = attended(rows, group * depth, depth)
        y = multiply(x, t.o_down.part(group * rank, rank).values, columns, like=out)
        pypto.assemble(y, [rows.first, group * rank], out)


def _output(t: Tensors, connection: Connection, low: Tensor, rows: Rows) -> None:
    connection.write(rows, *project(rows.of(low), t.o_up))


def hyper_attention(t: Tensors, spec: V4Spec) -> None:
    tokens, width = t.streams.shape[0], spec.head_dim
    by_head, groups = [tokens * spec.heads, width], spec.heads * width // t.o_down.inputs
    parts = head_parts(spec.heads, width, groups)
    assert parts is not None
    low, query, mixed = t.low_query, t.query, HeadRows(t.mixed, spec.heads, parts)
    compressors, index = Compressor.all_of(t, spec), _index(t, spec) if spec.top_k else None

    connection, entries = Connection(t, spec), None
    _stage(t, spec, "prolog", partial(_prolog, t, spec, connection, compressors, low, index))
    if compressors:
        compress(t, compressors, spec.eps)
        entries = Entries(t.entry_rows, False, t.entry_rows.shape[1], stream_tiles.ENTRY_CHUNK)
    if index is not None:
        queries = partial(_queries, t, t.index_q, index.cache.shape[1], None, low, index.query)
        _stage(t, spec, "index_query", queries)
    queries = partial(_queries, t, t.q_up, width, spec.eps, low, query)
    _stage(t, spec, "query", queries, barrier=not compressors)
    connection.carry()
    if index is not None:
        entries = _chosen_entries(t, spec, index)
    attend(t, spec, reshaped(query, by_head, "query_heads", barrier=True), entries, mixed)
    attended = mixed.by_token("attended")
    _stage(t, spec, "groups", partial(_groups, t, groups, attended, t.low_output))
    # In one function, PyPTO hands a narrow product to the next within a core, and spoils it.
    _stage(t, spec, "output", partial(_output, t, connection, t.low_output), barrier=True)


def hyper_moe(t: Tensors, spec: V4Spec) -> None:
    assert spec.routing is not None
    connection = Connection(t, spec)
    connection.carry()
    mixture(t, spec, spec.routing, lambda rows: (connection.read(rows), None), connection.write)


def hyper_moe_block(t: Tensors, spec: V4Spec) -> None:
    assert spec.routing is not None
    connection = Connection(t, spec)

    def store(rows: Rows, y: Tensor) -> None:
        rows.store(y + 0.0, t.out)

    mixture(t, spec, spec.routing, lambda rows: (connection.read(rows), None), store)


def hyper_mlp_block(t: Tensors, spec: V4Spec) -> None:
    connection, routing = Connection(t, spec), spec.routing
    assert routing is not None

    def block(rows: Rows) -> None:
        rows.store(with_shared(t, routing, connection.read(rows), None), t.out)

    _stage(t, spec, "mlp", block)


def hyper_write(t: Tensors, spec: V4Spec) -> None:
    connection = Connection(t, spec)

    def write(rows: Rows) -> None:
        tiles.for_whole_rows(t.hidden.shape[1])
        connection.write(rows, widen(rows.of(t.hidden)))

    connection.carry()
    _stage(t, spec, "write", write, barrier=True)


def hyper_head(t: Tensors, spec: V4Spec) -> None:
    connection = Connection(t, spec)
    _stage(
        t, spec, "head", lambda rows: rows.store(round_like(connection.read(rows), t.out), t.out)
    )
