"""The tensor arguments of the kernels, and the run of tokens that a piece works on."""

from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import NamedTuple, TypeAlias

import pypto
from pypto import Tensor

Scalar: TypeAlias = int | pypto.SymbolicScalar


class Tensors(SimpleNamespace):
    """Named as in the ops. Vectors are [1, n]; what differs otherwise is noted.

    `Projection.named` reads the weights, with their biases and scales. The kernel's `temporaries`
    are here too.
    """

    hidden: Tensor
    query: Tensor
    attended: Tensor
    out: Tensor
    attn_norm: Tensor
    q_weight: Tensor
    o_weight: Tensor
    mlp_norm: Tensor
    cos: Tensor  # [tokens, 1, head_dim]
    sin: Tensor
    key_cache: Tensor  # [slots, kv_heads * head_dim], or [slots * kv_heads, head_dim] head-major
    value_cache: Tensor
    page: Tensor  # [page_size]; only its shape is read
    slots: Tensor  # rows of the cache: [tokens, 1], or [tokens, kv_heads] head-major
    block_table: Tensor
    lengths: Tensor  # [tokens, 1]
    query_tiles: Tensor | None = (
        None  # [tiles, 5]: sequence, first token, tokens, min and max length
    )
    positions: Tensor  # fp32 [1, context], counting from 0; given with query_tiles
    mask: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    final_norm: Tensor | None = None
    attn_norm_bias: Tensor | None = None
    mlp_norm_bias: Tensor | None = None
    final_norm_bias: Tensor | None = None


def _symbolic(a: Scalar) -> pypto.SymbolicScalar:
    return pypto.SymbolicScalar(a) if isinstance(a, int) else a


def least(a: Scalar, b: Scalar) -> Scalar:
    return _symbolic(a).min(b)


def most(a: Scalar, b: Scalar) -> Scalar:
    return _symbolic(a).max(b)


class Rows(NamedTuple):
    """`size` tokens from `first`. The launcher pads its tensors so that all of them exist."""

    first: Scalar
    size: int

    def of(self, tensor: Tensor) -> Tensor:
        rest = tensor.shape[1:]
        return pypto.view(tensor, [self.size, *rest], [self.first, *(0 for _ in rest)])

    def times(self, each: int) -> "Rows":
        """The same tokens, in a tensor with `each` rows for a token."""
        return Rows(self.first * each, self.size * each)

    def store(self, x: Tensor, tensor: Tensor) -> None:
        pypto.assemble(x, [self.first, 0], tensor)


# Of a run of tokens, so many columns from a first one.
Columns: TypeAlias = Callable[[Rows, int, int], Tensor]


def columns_of(x: Tensor, rows: Rows, first: int, count: int) -> Tensor:
    return pypto.view(x, [rows.size, count], [rows.first, first])


def in_turn(name: str, barrier: bool = False) -> Iterable[object]:
    """A loop of one turn. Its body is a function of its own, whose inputs come from memory."""
    return pypto.loop(1, name=name, idx_name=name, submit_before_loop=barrier)


def step(name: str, apart: bool, label: str = "") -> Iterator[None]:
    """One turn. If `apart`, it is a function of its own, and starts when all before it is done."""
    for _ in in_turn(name, barrier=True) if apart else range(1):
        pypto.set_semantic_label(label or name)
        yield


def chunks(tokens: Scalar, size: int, name: str, barrier: bool = False) -> Iterator[Rows]:
    """A device loop over the tokens.

    PyPTO tracks who waits for whom tile by tile only in tensors of a fixed size. Otherwise, or with
    `barrier`, the loop starts once all earlier work has finished.
    """
    fixed = isinstance(tokens, int)
    barrier = barrier or not fixed
    for index in pypto.loop(tokens // size, name=name, idx_name=name, submit_before_loop=barrier):
        yield Rows(0 if fixed else index * size, size)
