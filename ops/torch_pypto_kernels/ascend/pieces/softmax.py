"""The online softmax."""

from collections.abc import Callable
from typing import NamedTuple

import pypto
from pypto import DT_FP32, Tensor

from .tensors import Scalar

LOWEST = -3.4028234663852886e38


class Queries(NamedTuple):
    """A tile of `size` rows from `first`, of which `live` belong to it."""

    first: Scalar
    size: int
    live: Scalar

    def of(self, tensor: Tensor, column: Scalar, width: int, live: Scalar) -> Tensor:
        start = [self.first, column]
        return pypto.view(tensor, [self.size, width], start, valid_shape=[self.live, live])


class Softmax:
    """The running softmax of some query rows, carried along a loop over the context."""

    def __init__(self, rows: int, live: Scalar, head_dim: int) -> None:
        self.rows = Queries(0, rows, live)
        self.peak = pypto.tensor([rows, 1], DT_FP32, "peak")
        self.total = pypto.tensor([rows, 1], DT_FP32, "total")
        self.sums = pypto.tensor([rows, head_dim], DT_FP32, "sums")

    def absorb(self, scores: Tensor, mix: Callable[[Tensor], Tensor], first: bool) -> None:
        """Adds a chunk. `mix` multiplies weights by the chunk's values.

        The weights are taken against the chunk's own peak, so that no product waits for an
        earlier chunk.
        """
        peak = pypto.maximum(pypto.amax(scores, dim=-1, keepdim=True), LOWEST)  # never -inf
        weights = pypto.exp(scores - peak)
        total = pypto.sum(weights, dim=-1, keepdim=True)
        sums = mix(weights)
        if not first:
            old_peak, old_total, old_sums = (
                self.rows.of(x, 0, x.shape[1], x.shape[1])
                for x in (self.peak, self.total, self.sums)
            )
            joint = pypto.maximum(old_peak, peak)
            old, new = pypto.exp(old_peak - joint), pypto.exp(peak - joint)
            peak, total, sums = joint, old_total * old + total * new, old_sums * old + sums * new
        self.peak[:], self.total[:], self.sums[:] = peak, total, sums

    def result(self) -> Tensor:
        """Zeros where nothing was seen. Otherwise the total is at least 1."""
        return self.sums / pypto.maximum(self.total, 0.5)
