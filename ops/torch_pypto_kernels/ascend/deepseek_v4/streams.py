"""Hyper-connections: how a block reads several residual streams, and writes to them.

`t.streams` is [tokens, streams * hidden].
"""

import pypto
from pypto import DT_FP32, Tensor

from ..moe.routing import softmax
from ..pieces import tiles
from ..pieces.rowwise import normed_input, round_like, sigmoid, total, widen
from ..pieces.tensors import Rows, Tensors, chunks, columns_of
from . import stream_tiles
from .spec import V4Spec


def _mixes(t: Tensors, rows: Rows, eps: float) -> Tensor:
    """[rows, mixes]. The norm has no gain, so it is applied after the product."""
    count, width = t.mix.values.shape

    firsts = range(0, width, stream_tiles.MIX_DEPTH)
    # As one tensor, the parts take one load.
    parts = pypto.tensor([len(firsts) * rows.size, count], DT_FP32, "parts")
    for index, first in enumerate(firsts):
        depth = min(stream_tiles.MIX_DEPTH, width - first)
        stream_tiles.for_widening(rows.size, depth)
        x = round_like(columns_of(t.streams, rows, first, depth), t.mix.values)
        tiles.for_narrow_projection(rows.size, columns=32)
        weight = pypto.view(t.mix.values, [count, depth], [0, first])
        part = pypto.matmul(x, weight, DT_FP32, b_trans=True)
        pypto.assemble(part, [index * rows.size, 0], parts)
    tiles.for_whole_rows(width)
    x = widen(rows.of(t.streams))
    squares = pypto.sum(x * x, dim=-1, keepdim=True)
    stream_tiles.for_mixes(rows.size, count)
    parts = pypto.reshape(parts, [len(firsts), rows.size * count])
    stream_tiles.for_mix_parts(len(firsts), rows.size, count)
    sums = pypto.reshape(pypto.sum(parts, 0, True), [rows.size, count])
    stream_tiles.for_mixes(rows.size, count)
    return sums / pypto.sqrt(squares * (1.0 / width) + eps)


class Connection:
    """Around one block. `read` and `carry` may come in any order, and `write` after `carry`."""

    def __init__(self, t: Tensors, spec: V4Spec) -> None:
        self._t, self._spec, self._mixing = t, spec, spec.mixing
        tokens, width = t.streams.shape
        self._count, self._hidden = spec.mixing.streams, width // spec.mixing.streams
        for rows in chunks(tokens, spec.rows, "mixes"):
            pypto.set_semantic_label("streams")
            rows.store(_mixes(t, rows, spec.eps), self._t.mixes)

    def _logits(self, rows: Rows, part: int) -> Tensor:
        """Of reading, writing and carrying over, which are parts 0, 1 and 2."""
        first, count = part * self._count, self._count ** max(part, 1)
        stream_tiles.for_mixes(rows.size, count)
        scale = widen(pypto.view(self._t.mix_scale, [1, 1], [0, part]))
        scale = scale if count == 1 else pypto.expand_clone(scale, [1, count])
        base = widen(pypto.view(self._t.mix_base, [1, count], [0, first]))
        return columns_of(self._t.mixes, rows, first, count) * scale + base

    def _weighted(self, rows: Rows, weights: Tensor, places: range) -> Tensor:
        """The sum of the streams, each times its own column of `weights`."""
        return total(
            widen(columns_of(self._t.streams, rows, stream * self._hidden, self._hidden))
            * pypto.view(weights, [rows.size, 1], [0, place])
            for stream, place in enumerate(places)
        )

    def read(self, rows: Rows) -> Tensor:
        """The block's input: fp32 [rows, hidden]."""
        pypto.set_semantic_label("streams")
        weights = sigmoid(self._logits(rows, 0)) + self._mixing.eps
        tiles.for_whole_rows(self._hidden)
        x, norm = self._weighted(rows, weights, range(self._count)), self._t.block_norm
        return x if norm is None else normed_input(x, norm, self._spec.eps)

    def _sinkhorn(self, rows: Rows) -> Tensor:
        """[rows, from * to]: close to a matrix whose rows and columns each sum to 1."""
        count, eps = self._count, self._mixing.eps
        x = pypto.reshape(self._logits(rows, 2), [rows.size, count, count])
        stream_tiles.for_sinkhorn(rows.size, count)
        x = softmax(x) + eps
        for step in range(2 * self._mixing.sinkhorn_steps - 1):
            x = x / (pypto.sum(x, dim=1 + step % 2, keepdim=True) + eps)
        return pypto.reshape(x, [rows.size, count * count])

    def _carry(self, rows: Rows) -> None:
        rows.store(sigmoid(self._logits(rows, 1)) * 2.0, self._t.shares)
        weights, count = self._sinkhorn(rows), self._count
        stream_tiles.for_streams(rows.size, self._hidden)
        for stream in range(count):
            x = self._weighted(rows, weights, range(stream, count * count, count))
            pypto.assemble(x, [rows.first, stream * self._hidden], self._t.carried)

    def carry(self) -> None:
        """All of the result that does not depend on the block, which it can run beside."""
        for rows in chunks(self._t.streams.shape[0], self._spec.rows, "carry"):
            pypto.set_semantic_label("carry")
            self._carry(rows)

    def write(self, rows: Rows, y: Tensor) -> None:
        """y: the block's result, fp32 [rows, hidden], in the vector tile that is set"""
        for stream in range(self._count):
            first = stream * self._hidden
            x = y * columns_of(self._t.shares, rows, stream, 1)
            x += columns_of(self._t.carried, rows, first, self._hidden)
            pypto.assemble(round_like(x, self._t.out), [rows.first, first], self._t.out)
