"""Affine indices: where an element lies, as a function of a few named axes."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

Size: TypeAlias = Any  # an int, or a sympy expression in the graph's symbolic sizes


def as_size(value: int | torch.SymInt) -> Size:
    """Comparing these adds no guard, as comparing SymInts would."""
    return _simplest(value.node.expr) if isinstance(value, torch.SymInt) else value


def _simplest(size: Size) -> Size:
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else size.expand()


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b whatever the symbols are."""
    difference = _simplest(b - a)
    return difference >= 0 if isinstance(difference, int) else bool(difference.is_nonnegative)


def quotient(a: Size, b: Size) -> Size | None:
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    ratio = (a / b).cancel()
    return _simplest(ratio) if ratio.as_numer_denom()[1] == 1 else None


class Axis(NamedTuple):
    """A variable that runs over [0, size)."""

    name: str
    size: Size

    @property
    def at(self) -> "Index":
        return Index(0, frozenset() if self.size == 1 else frozenset([(self, 1)]))


@dataclass(frozen=True)
class Index:
    """offset + sum(axis * step), with positive steps."""

    offset: Size = 0
    terms: frozenset[tuple[Axis, Size]] = frozenset()

    def __add__(self, other: "Index | Size") -> "Index":
        if not isinstance(other, Index):
            return Index(_simplest(self.offset + other), self.terms)
        steps = dict(self.terms)
        for axis, step in other.terms:
            steps[axis] = _simplest(steps.get(axis, 0) + step)
        return Index(_simplest(self.offset + other.offset), frozenset(steps.items()))

    def __mul__(self, factor: Size) -> "Index":
        terms = frozenset((axis, _simplest(step * factor)) for axis, step in self.terms)
        return Index(_simplest(self.offset * factor), terms)

    def step(self, axis: Axis) -> Size:
        return dict(self.terms).get(axis, 0)

    def largest(self) -> Size:
        return self.offset + sum(step * (axis.size - 1) for axis, step in self.terms)

    def within(self, start: Size, stop: Size) -> bool:
        return at_most(start, self.offset) and at_most(self.largest() + 1, stop)

    def replace(self, axis: Axis, by: "Index") -> "Index":
        if (step := self.step(axis)) == 0:
            return self
        return Index(self.offset, self.terms - {(axis, step)}) + by * step


ZERO = Index()


def flatten(index: tuple[Index, ...], shape: tuple[Size, ...]) -> Index:
    flat = ZERO
    for at, size in zip(index, shape, strict=True):
        flat = flat if size == 1 else flat * size + at
    return flat


def unflatten(flat: Index, shape: tuple[Size, ...]) -> tuple[Index, ...] | None:
    """The opposite of `flatten`, or None where an axis of `flat` spans two of `shape`."""
    index: list[Index] = []
    outermost = next((dim for dim, size in enumerate(shape) if size != 1), 0)
    for dim in reversed(range(len(shape))):
        size = shape[dim]
        if size == 1:
            index.append(ZERO)
            continue
        inner, flat = (flat, ZERO) if dim == outermost else divide(flat, size)
        if not inner.within(0, size):
            return None
        index.append(inner)
    return tuple(reversed(index))


def divide(index: Index, by: Size) -> tuple[Index, Index]:
    """(remainder, quotient). They are the true ones if the remainder stays below `by`."""
    quotients = {axis: quotient(step, by) for axis, step in index.terms}
    if isinstance(index.offset, int) and isinstance(by, int):
        whole = index.offset // by
    else:
        whole = quotient(index.offset, by) or 0
    inner = frozenset(term for term in index.terms if quotients[term[0]] is None)
    outer = frozenset(term for term in quotients.items() if term[1] is not None)
    return Index(_simplest(index.offset - whole * by), inner), Index(whole, outer)
