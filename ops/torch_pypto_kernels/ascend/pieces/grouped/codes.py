"""From a weight's bytes to the numbers that its codes stand for.

All of it is arithmetic that is exact in fp16. PyPTO 0.2.0 cannot view an integer's bits as a float,
and its cost model knows no bit operation.
"""

from collections.abc import Callable
from typing import NamedTuple

import pypto
from pypto import Tensor

from .. import tiles
from ..tensors import Scalar


def rounded(x: Tensor, step: int, plus: int = 0) -> Tensor:
    """To the nearest multiple of `step`, which is all that fp16 holds around 1,536 steps."""
    return x + 1536.0 * step + (plus - 1536.0 * step)


def split_sign(centred: Tensor, middle: int) -> tuple[Tensor, Tensor]:
    """Of floats' codes less `middle`: half of that, negated if the sign bit is clear, and the
    other bits less that half."""
    sign = pypto.maximum(pypto.minimum((centred + 0.5) * float(middle), middle / 2), -middle / 2)
    return sign, centred - sign


class Codebook(NamedTuple):
    """A code, less the `middle` one, is its level or gives it by `levels`.

    It stands for its level times `unit`, and no level is beyond `largest`, a power of two.
    """

    bits: int
    largest: int
    unit: float = 1.0
    has_zero: bool = False
    levels: Callable[[Tensor], Tensor] | None = None

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def excess(self) -> tuple[int, ...]:
        """By which each of `planes` is too large. Dividing the inputs instead costs less."""
        return (1, 1 if self.levels else 16)[: self.per_byte]

    def planes(self, byte: Tensor) -> list[Tensor]:
        """fp16 bytes -> the levels of each one's first code, and in four bits of its second."""
        if self.bits == 8:
            planes = [byte + -128.0]
        else:
            byte = byte + -135.5  # the half keeps the rounding from a tie
            high = rounded(byte, 16)
            planes = [byte - high + -0.5, high * (1 / 16) if self.levels else high]
        return [*map(self.levels, planes)] if self.levels else planes


class Expert(NamedTuple):
    """One of a stack, which tasks have chosen. `entries` are as `distinct` gives them."""

    entries: Tensor
    turn: Scalar

    def read(self, held: int) -> tuple[Scalar, Scalar]:
        """Its number, and 1 if any token goes through it. These hold only within a function."""
        with tiles.kept():
            pypto.set_vec_tile_shapes(1, 8)  # reading a computed scalar is a vector operation
            entry = self.entries[0, self.turn]
        return entry % held, entry // held


class Codes(NamedTuple):
    """Some outputs of a weight with groups. Nothing is viewed until a loop over them does it.

    The scales, each before its zero if it has one, are [stack, outputs, groups, 1 or 2]. For one
    token the last two axes are one.
    """

    book: Codebook
    values: Tensor  # uint8 [stack, outputs, inputs / per_byte]
    scale: Tensor
    order: Tensor | None  # int32 [stack, inputs]
    outputs: int
    first: Scalar = 0
    expert: Expert | None = None

    @property
    def inputs(self) -> int:
        return self.values.shape[2] * self.book.per_byte

    @property
    def groups(self) -> int:
        return self.scale.shape[2] // (1 + self.book.has_zero if len(self.scale.shape) == 3 else 1)

    def of_expert(self, expert: Expert) -> "Codes":
        return self._replace(expert=expert, outputs=self.values.shape[1])

    def place(self) -> Scalar:
        """In the stack. An expert is computed even if it is not used: the shape of a vector
        operation's result cannot depend on a computed scalar."""
        return 0 if self.expert is None else self.expert.read(self.values.shape[0])[0]
