"""The kernels of latent attention, of its parts and of the indexer."""

import math

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..gqa.kernels import partial_output
from ..pieces.paged_rows import Selection
from ..pieces.tensors import Scalar, Tensors
from .attention import attend
from .indexer import Index, Payload, select
from .prolog import prolog
from .spec import MlaSpec


def _index(t: Tensors, spec: MlaSpec) -> Index:
    return Index(
        query=t.index_query,
        weights=t.index_weights,
        cache=t.index_cache,
        rows=t.cache_rows,
        whole_tiles=spec.whole_tiles,
        lengths=t.lengths if t.index_lengths is None else t.index_lengths,
        mask=t.index_mask,
    )


def _select(t: Tensors, spec: MlaSpec, index: Index) -> Selection:
    selection = Selection(t.selected_rows, t.selected_bias)
    payloads = [Payload(t.cache_rows if t.latent_rows is None else t.latent_rows)]
    payloads += [] if t.latent_bias is None else [Payload(t.latent_bias, by_token=True)]

    def store(token: Scalar, bias: Tensor, rows: Tensor, added: Tensor | None = None) -> None:
        first = pypto.view(t.cache_rows, [1, 1], [t.sequences[token, 0], 0])
        selection.store(token, bias if added is None else bias + added, rows, first)

    select(t, spec, index, payloads, store)
    return selection


def _given(t: Tensors) -> Selection | None:
    return None if t.selected_rows is None else Selection(t.selected_rows, t.selected_bias)


def _front(t: Tensors, spec: MlaSpec, out: Tensor) -> None:
    index = _index(t, spec) if spec.top_k else None
    prolog(t, spec, t.query, index)
    if index is None:
        attend(t, spec, out, _given(t))
    else:
        attend(t, spec, out, _select(t, spec, index), index.lengths)


def mla_prolog(t: Tensors, spec: MlaSpec) -> None:
    prolog(t, spec, t.out, None)


def lightning_indexer(t: Tensors, spec: MlaSpec) -> None:
    def store(token: Scalar, bias: Tensor, positions: Tensor) -> None:
        chosen = pypto.where(pypto.gt(bias, -math.inf), pypto.cast(positions, DT_FP32), -1.0)
        chosen = pypto.view(pypto.cast(chosen, DT_INT32), [1, spec.top_k], [0, 0])
        pypto.assemble(chosen, [token, 0], t.out)

    index = _index(t, spec)
    prolog(t, spec, None, index)
    select(t, spec, index, [Payload(t.index_positions)], store)


def latent_attention(t: Tensors, spec: MlaSpec) -> None:
    attend(t, spec, t.out, _given(t))


def mla_front(t: Tensors, spec: MlaSpec) -> None:
    _front(t, spec, t.out)


def mla_block(t: Tensors, spec: MlaSpec) -> None:
    _front(t, spec, t.attended)
    partial_output(t, spec, t.attended)
