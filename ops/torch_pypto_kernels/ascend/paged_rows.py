"""Caches that hold one row a position, and attention of all heads to such rows.

A cache is [pages * page_size, width]. `t.page_zero` is an int32 zero.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..spec import MOST_ELEMENTS, KernelSpec
from . import row_tiles, tiles
from .attention import Softmax
from .pieces import round_like, widen
from .tensors import Scalar, Tensors, in_turn, least, most

_ONE_PAGE = 1 << 30
_LOWEST = -3.4028234663852886e38


def reshaped(x: Tensor, shape: list[Scalar], name: str, barrier: bool = False) -> Tensor:
    """The same memory. PyPTO allows that only in a loop of its own.

    Without a `barrier`, that loop has an edge from each store to `x`.
    """
    for _ in in_turn(name, barrier):
        result = pypto.reshape(x, shape, inplace=True)
    return result


def after_earlier_work(t: Tensors) -> Scalar:
    """Zero, for the address of some task that comes before any loop over `t.lengths`.

    In a captured graph the AI CPU waits for earlier work before it reads an input for an address,
    and not before it reads one for a loop's bound.
    """
    return least(most(t.lengths[0, 0], 0), 0)


def side_by_side(parts: Sequence[Tensor], live: Scalar | None = None) -> Tensor:
    """As the operand of a product, which loads each part straight from where it lies."""
    if len(parts) == 1:
        return parts[0]
    rows, width = parts[0].shape[0], sum(part.shape[1] for part in parts)
    joined, column = pypto.tensor([rows, width], parts[0].dtype, "joined"), 0
    for part in parts:
        pypto.assemble(part, [0, column], joined)
        column += part.shape[1]
    valid = [rows if live is None else live, width]
    return pypto.view(joined, [rows, width], [0, 0], valid_shape=valid)


def gather(t: Tensors, cache: Tensor, rows: Tensor, as_keys: bool) -> Tensor:
    """rows: int32 [1, n], all within the cache -> [n, width], for the product that is set up.

    PyPTO's own paging takes a fixed page size and trusts the table. So it is shown a single page.
    """
    return pypto.experimental.gather_in_l1(
        cache, rows, t.page_zero, _ONE_PAGE, cache.shape[1], True, as_keys
    )


def gather_for_vectors(t: Tensors, cache: Tensor, rows: Tensor, most_rows: int) -> Tensor:
    """As `gather`, in the vector tile that is set.

    PyPTO 0.2.0 emits no address for a source with a dynamic axis. So it is shown a view of a fixed
    size, which no cache exceeds.
    """
    width = cache.shape[1]
    fixed = pypto.view(
        cache, [min(most_rows, MOST_ELEMENTS // width), width], [0, 0], valid_shape=cache.shape
    )
    return pypto.experimental.gather_in_ub(fixed, rows, t.page_zero, _ONE_PAGE, -2)


class Selection(NamedTuple):
    """The rows of a cache that each token attends to."""

    rows: Tensor  # int32 [tokens, n]. A hidden row too is a written one, since 0 * NaN is NaN
    bias: Tensor  # fp32 [tokens, n], added to the scores; -inf hides a row

    def store(self, token: Scalar, bias: Tensor, rows: Tensor, spare: Tensor | None = None) -> None:
        """bias, rows: [1, n]. A hidden row may be any. `spare`: int32 [1, 1], a written row."""
        seen, rows = pypto.gt(bias, -math.inf), pypto.cast(rows, DT_FP32)
        if spare is None:
            spare = pypto.amax(pypto.where(seen, rows, 0.0), dim=-1, keepdim=True)
        rows = pypto.where(seen, rows, pypto.expand_clone(widen(spare), rows.shape))
        pypto.assemble(pypto.cast(rows, DT_INT32), [token, 0], self.rows)
        pypto.assemble(bias, [token, 0], self.bias)


@dataclass(frozen=True)
class Query:
    """One token's heads."""

    spec: KernelSpec
    query: Sequence[Tensor]  # [heads, width] for each cache of keys. The first holds the values too

    def scores(self, keys: Tensor, live: Scalar) -> Tensor:
        """keys: [n, all widths], of which `live` count. That must be known only at run time."""
        products = pypto.matmul(side_by_side(self.query), keys, DT_FP32, b_trans=True)
        row_tiles.for_softmax(self.spec.rows, self.spec.heads, keys.shape[0])
        # As in dense attention, the weights must not wait for the running softmax.
        pypto.set_pass_options(sg_set_scope=1)
        # Without this view, or with one that it can remove, PyPTO puts the product in the softmax's
        # task, which no core can run.
        valid = [products.shape[0], live]
        return pypto.view(products, products.shape, [0, 0], valid_shape=valid) * self.spec.scale

    def for_keys(self) -> None:
        heads, width = self.query[0].shape
        tiles.for_scores(heads, width)
        row_tiles.for_row_keys(self.spec.rows, heads, width)

    def for_values(self) -> None:
        heads, width = self.query[0].shape
        pypto.set_pass_options(sg_set_scope=-1)
        tiles.for_columns(heads, width)
        row_tiles.for_row_values(self.spec.rows, heads, width)

    def attend(
        self, t: Tensors, caches: Sequence[Tensor], rows: Tensor, bias: Tensor, live: Scalar
    ) -> Tensor:
        """To a token's whole `Selection` at once: [heads, width], in the cache's dtype."""
        self.for_keys()
        keys = side_by_side([gather(t, cache, rows, True) for cache in caches], live)
        scores = self.scores(keys, live) + bias
        weights = pypto.exp(scores - pypto.maximum(pypto.amax(scores, -1, True), _LOWEST))
        # The total is 0 if every row is hidden, and otherwise at least 1.
        weights = weights / pypto.maximum(pypto.sum(weights, -1, True), 0.5)
        weights = round_like(weights, caches[0])
        self.for_values()
        return pypto.matmul(weights, gather(t, caches[0], rows, False), weights.dtype)


@dataclass(frozen=True)
class Heads(Query):
    """On their way through a context."""

    softmax: Softmax
