"""The tensor arguments of the kernels, and the run of tokens that a piece works on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import pypto
from pypto import Tensor

Scalar: TypeAlias = int | pypto.SymbolicScalar


class Tensors(SimpleNamespace):
    """A kernel's arguments and temporaries, named as in the ops. One that is not given is None.

    `t.q`, `t.gate` and so on are each a `Weight`. Vectors are [1, n], and `lengths` is [tokens, 1].
    """

    def __getattr__(self, name: str) -> Any:
        return None


def _symbolic(a: Scalar) -> pypto.SymbolicScalar:
    return pypto.SymbolicScalar(a) if isinstance(a, int) else a


def least(a: Scalar, b: Scalar) -> Scalar:
    return _symbolic(a).min(b)


def most(a: Scalar, b: Scalar) -> Scalar:
    return _symbolic(a).max(b)


def after_earlier_work(t: Tensors) -> Scalar:
    """Zero, for the address of some task that comes before any loop over `t.lengths` or `t.spans`.

    In a captured graph the AI CPU waits for earlier work before it reads an input for an address,
    and not before it reads one for a loop's bound.
    """
    indices = t.spans if t.lengths is None else t.lengths
    return least(most(indices[0, 0], 0), 0)


class Rows(NamedTuple):
    """`size` tokens from `first`. The launcher pads its tensors so that all of them exist."""

    first: Scalar
    size: int

    def of(self, tensor: Tensor) -> Tensor:
        rest = tensor.shape[1:]
        return pypto.view(tensor, [self.size, *rest], [self.first, *(0 for _ in rest)])

    def times(self, per_token: int) -> "Rows":
        """The same tokens, in a tensor with so many rows for a token."""
        return Rows(self.first * per_token, self.size * per_token)

    def store(self, x: Tensor, tensor: Tensor) -> None:
        pypto.assemble(x, [self.first, 0], tensor)


# Of a run of tokens, so many columns from a first one.
Columns: TypeAlias = Callable[[Rows, int, int], Tensor]


def columns_of(x: Tensor, rows: Rows, first: int, count: int) -> Tensor:
    return pypto.view(x, [rows.size, count], [rows.first, first])


def in_turn(name: str, barrier: bool = False) -> Iterable[object]:
    """A loop of one turn. Its body is a function of its own, whose inputs come from memory."""
    return pypto.loop(1, name=name, idx_name=name, submit_before_loop=barrier)


def if_positive(value: Scalar, name: str) -> Iterable[object]:
    """As `in_turn`, or else no turn. Unlike a `pypto.cond`, it compiles nothing twice."""
    return pypto.loop(least(most(value, 0), 1), name=name, idx_name=name)


def step(name: str, label: str = "", apart: bool = True, barrier: bool = True) -> Iterator[None]:
    """One turn. If `apart` it is a function of its own, which a `barrier` starts after all else."""
    for _ in in_turn(name, barrier) if apart else range(1):
        pypto.set_semantic_label(label or name)
        yield


def reshaped(x: Tensor, shape: list[Scalar], name: str, barrier: bool = False) -> Tensor:
    """The same memory. PyPTO allows that only in a loop of its own.

    Without a `barrier`, that loop has an edge from each store to `x`.
    """
    for _ in in_turn(name, barrier):
        result = pypto.reshape(x, shape, inplace=True)
    return result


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


def chunks(tokens: Scalar, size: int, name: str, barrier: bool = False) -> Iterator[Rows]:
    """A device loop over the tokens.

    PyPTO tracks who waits for whom tile by tile only in tensors of a fixed size. Otherwise, or with
    `barrier`, the loop starts once all earlier work has finished.
    """
    fixed = isinstance(tokens, int)
    barrier = barrier or not fixed
    for index in pypto.loop(tokens // size, name=name, idx_name=name, submit_before_loop=barrier):
        yield Rows(0 if fixed else index * size, size)
