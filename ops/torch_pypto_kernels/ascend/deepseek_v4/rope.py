"""V4's RoPE, which turns neighbours among a head's last elements.

Rows stay two-dimensional, so that the turn shares a task with the work before it. Tables are
[tokens, rope_dim], with the sines of even elements negated. Each row of `t.neighbours`, int32
[128, rope_dim], is 1, 0, 3, 2, ...
"""

from typing import NamedTuple

import pypto
from pypto import Tensor

from ..pieces.rowwise import round_like
from ..pieces.tensors import Rows, Scalar, Tensors


class PartialRope(NamedTuple):
    neighbours: Tensor
    cos: Tensor  # [rows or 1, rope_dim]
    sin: Tensor

    @classmethod
    def of(cls, t: Tensors, rows: Rows, prefix: str = "") -> "PartialRope":
        return cls(t.neighbours, *(rows.of(getattr(t, prefix + name)) for name in ("cos", "sin")))

    def _parts(self, x: Tensor, back: bool) -> list[Tensor]:
        (rows, width), size = x.shape, self.cos.shape[1]
        last = pypto.view(x, [rows, size], [0, width - size])
        across = pypto.gather(last, 1, Rows(0, rows).of(self.neighbours)) * self.sin
        turned = last * self.cos - across if back else last * self.cos + across
        return [turned] if size == width else [pypto.view(x, [rows, width - size], [0, 0]), turned]

    def turn(self, x: Tensor) -> Tensor:
        """x: [rows, width], with a head in each row"""
        parts = self._parts(x, False)
        return parts[0] if len(parts) == 1 else pypto.concat(parts, 1)

    def store(self, x: Tensor, row: Scalar, column: int, out: Tensor, back: bool = False) -> None:
        """Turns `x`, or turns it `back`, on its way into `out`."""
        for part in self._parts(x, back):
            pypto.assemble(round_like(part, out), [row, column], out)
            column += part.shape[1]
