"""Caches that hold one row a position, and choices of their rows.

A cache is [pages * page_size, width]. `t.page_zero` is an int32 zero.
"""

import math
from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..spec import MOST_ELEMENTS
from .rowwise import widen
from .tensors import Scalar, Tensors

_ONE_PAGE = 1 << 30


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
