"""Compresses each group of `rate` tokens into one entry, at the token that closes the group.

`t.state_rows` is int32 [tokens, 2 * rate]: the rows of a state cache up to a token's own.
`t.closed` is int32 [tokens, 1]: the entries that it sees, within those of `t.entry_rows`.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import pypto
from pypto import Tensor

from ..pieces import cache, tiles
from ..pieces.paged_rows import gather_for_vectors
from ..pieces.projections import Weight
from ..pieces.rowwise import normed_input, total, widen
from ..pieces.tensors import Rows, Scalar, Tensors, least, most
from . import stream_tiles
from .rope import PartialRope
from .spec import V4Spec


class Compressor(NamedTuple):
    state_rows: int
    kv: Weight
    gate: Weight
    offsets: Tensor  # [rate, state_width]
    norm: Tensor
    states: Tensor  # [rows, 2 * state_width]: values, then gates
    entries: Tensor  # [rows, width]

    @classmethod
    def all_of(cls, t: Tensors, spec: V4Spec) -> list["Compressor"]:
        """Attention's own and the indexer's, where the call has them."""
        names = "pool_kv", "pool_gate", "pool_offsets", "pool_norm", "state_cache", "entry_cache"
        both = (
            cls(spec.state_rows, *(getattr(t, prefix + name) for name in names))
            for prefix in ("", "index_")
        )
        return [compressor for compressor in both if compressor.entries is not None]

    @property
    def overlaps(self) -> bool:
        return bool(self.offsets.shape[1] > self.entries.shape[1])

    def keep(self, slots: Tensor, values: Tensor, gates: Tensor) -> None:
        tiles.for_whole_rows(self.states.shape[1])
        cache.write(self.states, slots, pypto.concat([values, gates], 1))

    def _group(self, t: Tensors, token: Scalar, back: int) -> tuple[Tensor, Tensor]:
        """Values and gates, [rate, width], of the group so many before the token's own."""
        (rate, state_width), width = self.offsets.shape, self.entries.shape[1]
        rows = pypto.view(
            t.state_rows, [1, rate], [token, t.state_rows.shape[1] - (back + 1) * rate]
        )
        held, first = (
            gather_for_vectors(t, self.states, rows, self.state_rows),
            state_width - (back + 1) * width,
        )
        values, gates, offsets = (
            widen(pypto.view(x, [rate, width], [0, start + first]))
            for x, start in ((held, 0), (held, state_width), (self.offsets, 0))
        )
        return values, gates + offsets

    def close(self, t: Tensors, token: Scalar, has_earlier: bool, eps: float) -> None:
        width = self.entries.shape[1]
        stream_tiles.for_compressing(self.offsets.shape[0], width)
        groups = [
            self._group(t, token, back) for back in range(1 + (self.overlaps and has_earlier))
        ]
        peak = reduce(pypto.maximum, (pypto.amax(x, dim=0, keepdim=True) for _, x in groups))
        weighted = [(values, pypto.exp(gates - peak)) for values, gates in groups]
        merged = pypto.sum(total(x * weights for x, weights in weighted), dim=0, keepdim=True)
        merged /= pypto.sum(total(weights for _, weights in weighted), dim=0, keepdim=True)
        row = t.entry_rows[t.sequences[token, 0], most(t.closed[token, 0] - 1, 0)]
        entry = normed_input(merged, self.norm, eps)
        PartialRope.of(t, Rows(token, 1), "entry_").store(entry, row, 0, self.entries)


def compress(t: Tensors, compressors: Sequence[Compressor], eps: float) -> None:
    """A task before this must have used `after_earlier_work`."""
    rate, overlaps = compressors[0].offsets.shape[0], any(each.overlaps for each in compressors)
    tokens = t.counts.shape[0]
    for token in pypto.loop(tokens, name="compress", idx_name="pooled", submit_before_loop=True):
        count = most(t.counts[token, 0], 0)
        closes = least(count, 1) - least(count % rate, 1)
        for _ in pypto.loop(closes, name="close", idx_name="close"):
            has_earlier = overlaps and bool(pypto.cond(count > rate))
            pypto.set_semantic_label("compressor")
            tiles.join_vector_tasks(4)
            for each in compressors:
                each.close(t, token, has_earlier, eps)
