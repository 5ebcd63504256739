"""The vector cores multiply levels by inputs in fp16, and sum each group in fp32 and scale it."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import pypto
from pypto import DT_FP32, Tensor

from .. import tiles
from ..rowwise import widen
from ..tensors import reshaped
from . import code_tiles
from .codes import Codebook, Codes
from .inputs import dealt, in_fp16, in_order
from .slabs import Slab, by_group, in_slabs

_SUMMING, _SCALING = 1 << 10, 1 << 20  # the first scopes of such tasks

T = TypeVar("T")


def _a_task_each(items: Iterable[T], first_scope: int) -> Iterator[T]:
    """A scope joins only what is connected, so a task's tiles must share an operation."""
    for scope, item in enumerate(items, first_scope):
        pypto.set_pass_options(sg_set_scope=scope)
        yield item
    pypto.set_pass_options(sg_set_scope=-1)


def _stacked(parts: list[Tensor]) -> Tensor:
    rows, width = parts[0].shape
    whole = pypto.tensor([len(parts) * rows, width], parts[0].dtype, "stacked")
    for place, part in enumerate(parts):
        pypto.assemble(part, [place * rows, 0], whole)
    return whole


def _group_sums(x: Tensor, tile: code_tiles.Tile, copies: int) -> Tensor:
    """[1, n, width] -> fp32 [1, n, groups, copies]"""
    sums = pypto.sum(by_group(x, tile), dim=-1, keepdim=True)
    return sums if copies == 1 else pypto.expand_clone(sums, [*sums.shape[:3], copies])


class _Token(NamedTuple):
    """One token's inputs over `scale`, at which no byte's products overflow fp16."""

    planes: Tensor  # fp16 [1, per_byte, in / per_byte], of which the second is negated
    scale: Tensor  # [1, 1, 1]
    sums: Tensor | None = None  # [1, 1, 2 * groups]: each group's, twice
    evens: Tensor | None = None  # [1, 1, 2 * groups]: 1, 0, 1, 0, ...

    def _sums(self, slab: Slab, task_rows: int) -> Tensor:
        """Of its products with the levels: [1, outputs or more, groups], each twice with a zero."""
        codes, book, tile = slab.codes, slab.codes.book, code_tiles.for_summing(slab.codes)
        width, copies = codes.values.shape[2], 1 + book.has_zero
        rows = max(slab.size, code_tiles.rows_kept_in_memory(codes.groups * copies))
        sums = pypto.tensor([1, rows, codes.groups, copies], DT_FP32, "sums")
        part = tile.width if tile.width % tile.group == 0 else tile.group
        corners = itertools.product(range(0, slab.size, task_rows), range(0, width, part))
        for row, column in _a_task_each(corners, _SUMMING):
            size = min(part, width - column)
            pypto.set_vec_tile_shapes(1, book.per_byte, tile.width)
            planes = pypto.view(self.planes, [1, book.per_byte, size], [0, 0, column]) * 1.0
            inputs = [pypto.view(planes, [1, 1, size], [0, n, 0]) for n in range(book.per_byte)]
            levels = slab.part(row, task_rows).planes(tile, column, size)
            products = reduce(operator.sub, map(operator.mul, levels, inputs))
            corner = [0, row, column // tile.group, 0]
            pypto.assemble(_group_sums(products, tile, copies), corner, sums)
        return pypto.reshape(sums, [1, rows, codes.groups * copies])

    def _scaled(self, slab: Slab, sums: Tensor) -> Tensor:
        """Scales and zeros alternate, so a view from the second has each zero under its scale."""
        codes, count = slab.codes, sums.shape[2]
        if codes.book.has_zero:
            inputs, evens = (
                pypto.view(x, [1, 1, count], [0, 0, 0]) for x in (self.sums, self.evens)
            )
            zeros = widen(slab.of(codes.scale, [count], 1)) + -float(codes.book.middle)
            sums = (sums - zeros * inputs) * evens
        return sums * widen(slab.of(codes.scale, [count]))

    def multiply(self, y: Tensor, tasks: code_tiles.Tasks, slab: Slab) -> None:
        """y: [1, outputs, 1]"""
        code_tiles.join_tasks(1)
        book, sums = slab.codes.book, self._sums(slab, tasks.summing)
        for row in _a_task_each(range(0, slab.size, tasks.scaling), _SCALING):
            code_tiles.for_scaling(slab.codes).set()
            own, scale = slab.part(row, tasks.scaling), self.scale * book.unit
            part = pypto.view(sums, [1, own.size, sums.shape[2] - book.has_zero], [0, row, 0])
            found = pypto.sum(self._scaled(own, part), dim=-1, keepdim=True)
            pypto.assemble(found * scale, [0, own.first, 0], y)


def _planes(x: Tensor, book: Codebook) -> Tensor:
    planes = x if book.bits == 8 else _stacked(dealt(x, [1.0, -1 / book.excess[1]]))
    return pypto.reshape(planes, [1, book.per_byte, x.shape[1] // book.per_byte])


def _input_sums(x: Tensor, groups: int) -> Tensor:
    width = x.shape[1]
    tile = code_tiles.Tile.within(tiles.VECTOR_ELEMENTS, width, width // groups)
    pypto.set_vec_tile_shapes(1, tile.width)
    return pypto.reshape(_group_sums(x, tile, 2), [1, 1, 2 * groups])


def _evens(groups: int) -> Tensor:
    pypto.set_vec_tile_shapes(2 * groups + -2 * groups % 16)
    halves = pypto.arange(0.0, float(groups), 0.5)
    return pypto.reshape((pypto.floor(halves) - halves) * 2.0 + 1.0, [1, 1, 2 * groups])


def _tokens(x: Tensor, weights: Sequence[Codes]) -> Iterator[_Token]:
    """Each value is made once. PyPTO 0.2.0 merges a task's equal stores, and one result is lost."""
    made: dict[object, Any] = {}

    def once(key: object, make: Callable[..., Any], *arguments: object) -> Any:
        if (make, key) not in made:
            made[make, key] = make(*arguments)
        return made[make, key]

    for codes in weights:
        book, groups = codes.book, codes.groups
        peak = 32768 // (book.per_byte * book.largest)
        scaled, scale = once(peak, in_fp16, x, peak)
        scale = once(peak, pypto.reshape, scale, [1, 1, 1])
        ordered = once(key := (peak, id(codes.order)), in_order, scaled, codes)
        token = _Token(once((key, book.excess), _planes, ordered, book), scale)
        if book.has_zero:
            sums = once((key, groups), _input_sums, ordered, groups)
            token = token._replace(sums=sums, evens=once(groups, _evens, groups))
        yield token


def products(x: Tensor, weights: Sequence[Codes]) -> list[Tensor]:
    tokens = [*_tokens(x, weights)]
    results = [pypto.tensor([1, each.outputs, 1], DT_FP32, "product") for each in weights]
    for token, codes, y in zip(tokens, weights, results, strict=True):
        tasks = code_tiles.Tasks.of(codes, [each.outputs for each in weights])
        in_slabs(codes, tasks.summing, y is results[0], partial(token.multiply, y, tasks))
    return [reshaped(y, [1, y.shape[1]], "product", barrier=y is results[0]) for y in results]
