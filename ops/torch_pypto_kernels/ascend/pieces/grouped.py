"""Products with weights that have a scale for each group of codes.

The A2's cube cores take none of these formats. For many tokens, the vector cores expand a slab of
outputs to the model's dtype, and the cube cores multiply by that. For one token, reading the slab
would take as long as reading a float weight, so the vector cores do the whole product.

A device loop walks the slabs, which bounds both the memory and the time to compile.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import pypto
from pypto import DT_FP16, DT_FP32, DT_INT32, CastMode, Tensor

from . import code_tiles, tiles
from .codes import Codes
from .matrices import multiply
from .rowwise import round_like, total, widen
from .tensors import Scalar, in_turn, reshaped

_LEAST_PEAK = 1e-30  # of an all-zero row
_MARKING, _SUMMING, _SCALING = 1 << 9, 1 << 10, 1 << 20  # the first scopes of such tasks

T = TypeVar("T")


def _a_task_each(items: Iterable[T], first_scope: int) -> Iterator[T]:
    """A scope joins only what is connected, so a task's tiles must share an operation."""
    for scope, item in enumerate(items, first_scope):
        pypto.set_pass_options(sg_set_scope=scope)
        yield item
    pypto.set_pass_options(sg_set_scope=-1)


def _in_order(x: Tensor, codes: Codes) -> Tensor:
    """The input that each column multiplies."""
    if codes.order is None:
        return x
    shape = [1, codes.inputs]
    order = pypto.view(codes.order, shape, [codes.place(), 0], valid_shape=shape)
    code_tiles.for_gathering(x.shape[0])
    order = pypto.minimum(pypto.maximum(widen(order), 0.0), codes.inputs - 1.0)
    order = pypto.cast(order, DT_INT32)
    return pypto.gather(x, 1, order if x.shape == shape else pypto.expand_clone(order, x.shape))


def _marks(width: int, factors: Sequence[float], like: Tensor) -> list[Tensor]:
    """[width / 2, width] for the n-th factor, which it holds in column 2 * i + n of each row i."""
    pypto.set_vec_tile_shapes(count := width * width // 2)
    pypto.set_pass_options(sg_set_scope=_MARKING)
    places = pypto.reshape(pypto.arange(0.0, float(count), 1.0), [width // 2, width])
    pypto.set_vec_tile_shapes(width // 2, width)
    beyond = places - pypto.floor((places + 0.5) * (1 / (width + 2))) * (width + 2.0)
    marks = [
        round_like(pypto.minimum(pypto.abs(beyond + -float(n)) + -1.0, 0.0) * -factor, like)
        for n, factor in enumerate(factors)
    ]
    pypto.set_pass_options(sg_set_scope=-1)
    return marks


def _dealt(x: Tensor, factors: Sequence[float]) -> list[Tensor]:
    """The inputs of each byte's first code and of its second, times their factors, in any shape.

    Products with a matrix of marks pick them out. A gather would work out each one's address.
    """
    depth = math.gcd(x.shape[1], code_tiles.DEALT_COLUMNS)
    marks = _marks(depth, factors, x)
    tiles.for_whole_rows(x.shape[1])
    x = pypto.reshape(x, [math.prod(x.shape) // depth, depth])
    code_tiles.for_dealing(x.shape[0], depth)
    return [pypto.matmul(x, each, x.dtype, b_trans=True) for each in marks]


def _stacked(parts: list[Tensor]) -> Tensor:
    rows, width = parts[0].shape
    whole = pypto.tensor([len(parts) * rows, width], parts[0].dtype, "stacked")
    for place, part in enumerate(parts):
        pypto.assemble(part, [place * rows, 0], whole)
    return whole


class _Slab(NamedTuple):
    codes: Codes
    first: Scalar
    size: int
    place: Scalar

    def part(self, first: int, most: int) -> "_Slab":
        return self._replace(first=self.first + first, size=min(most, self.size - first))

    def of(self, x: Tensor, rest: list[int], last: int = 0) -> Tensor:
        """x: [stack, outputs, ...], from `last` on its last axis. `Weight.part` says why it is
        given a valid shape."""
        corner = [self.place, self.codes.first + self.first, *[0] * (len(rest) - 1), last]
        shape = [1, self.size, *rest]
        return pypto.view(x, shape, corner, valid_shape=shape)

    def planes(self, tile: code_tiles.Tile, first: int, count: int) -> list[Tensor]:
        """Of `count` bytes of each row."""
        tile.set()
        return self.codes.book.planes(
            pypto.cast(self.of(self.codes.values, [count], first), DT_FP16)
        )


def _by_group(x: Tensor, tile: code_tiles.Tile) -> Tensor:
    """[1, n, width] -> fp32 [1, n, groups, group]"""
    x = pypto.reshape(widen(x), [1, x.shape[1], x.shape[2] // tile.group, tile.group])
    tile.set_by_group()
    return x


def _group_sums(x: Tensor, tile: code_tiles.Tile, copies: int) -> Tensor:
    """[1, n, width] -> fp32 [1, n, groups, copies]"""
    sums = pypto.sum(_by_group(x, tile), dim=-1, keepdim=True)
    return sums if copies == 1 else pypto.expand_clone(sums, [*sums.shape[:3], copies])


def _peak(x: Tensor) -> Tensor:
    """Of one row. PyPTO would compare the tiles element by element, which takes far longer."""
    width, step = x.shape[1], pypto.get_vec_tile_shapes()[1]
    parts = (pypto.view(x, [1, min(step, width - at)], [0, at]) for at in range(0, width, step))
    return reduce(pypto.maximum, (pypto.amax(pypto.abs(each), -1, True) for each in parts))


class _Token(NamedTuple):
    """One token's inputs over `scale`, at which no byte's products overflow fp16."""

    planes: Tensor  # fp16 [1, per_byte, in / per_byte], of which the second is negated
    scale: Tensor  # [1, 1, 1]
    sums: Tensor | None = None  # [1, 1, 2 * groups]: each group's, twice
    evens: Tensor | None = None  # [1, 1, 2 * groups]: 1, 0, 1, 0, ...

    @classmethod
    def of(cls, x: Tensor, codes: Codes) -> "_Token":
        book, groups = codes.book, codes.groups
        with tiles.for_quantizing(codes.inputs):
            peak = _peak(x := widen(x))
            scale = pypto.maximum(peak, _LEAST_PEAK) * (book.per_byte * book.largest / 32768)
            x = pypto.cast(x / scale, DT_FP16, CastMode.CAST_RINT)
            scale = pypto.reshape(scale, [1, 1, 1])
        x = _in_order(x, codes)
        planes = x if book.bits == 8 else _stacked(_dealt(x, [1.0, -1 / book.excess[1]]))
        planes = pypto.reshape(planes, [1, book.per_byte, codes.values.shape[2]])
        if not book.has_zero:
            return cls(planes, scale)
        tile = code_tiles.Tile.within(tiles.VECTOR_ELEMENTS, codes.inputs, codes.inputs // groups)
        tile.set()
        sums = _group_sums(pypto.reshape(x, [1, 1, codes.inputs]), tile, 2)
        pypto.set_vec_tile_shapes(2 * groups + -2 * groups % 16)
        halves = pypto.arange(0.0, float(groups), 0.5)
        evens = (pypto.floor(halves) - halves) * 2.0 + 1.0
        return cls(
            planes, scale, *(pypto.reshape(each, [1, 1, 2 * groups]) for each in (sums, evens))
        )

    def _sums(self, slab: _Slab, task_rows: int) -> Tensor:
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

    def _scaled(self, slab: _Slab, sums: Tensor) -> Tensor:
        """Scales and zeros alternate, so a view from the second has each zero under its scale."""
        codes, count = slab.codes, sums.shape[2]
        if codes.book.has_zero:
            inputs, evens = (
                pypto.view(x, [1, 1, count], [0, 0, 0]) for x in (self.sums, self.evens)
            )
            zeros = widen(slab.of(codes.scale, [count], 1)) + -float(codes.book.middle)
            sums = (sums - zeros * inputs) * evens
        return sums * widen(slab.of(codes.scale, [count]))

    def multiply(self, y: Tensor, tasks: code_tiles.Tasks, slab: _Slab) -> None:
        """y: [1, outputs, 1]"""
        code_tiles.join_tasks(1)
        book, sums = slab.codes.book, self._sums(slab, tasks.summing)
        for row in _a_task_each(range(0, slab.size, tasks.scaling), _SCALING):
            code_tiles.for_scaling(slab.codes).set()
            own, scale = slab.part(row, tasks.scaling), self.scale * book.unit
            part = pypto.view(sums, [1, own.size, sums.shape[2] - book.has_zero], [0, row, 0])
            found = pypto.sum(self._scaled(own, part), dim=-1, keepdim=True)
            pypto.assemble(found * scale, [0, own.first, 0], y)


def _multiply_expanded(inputs: list[Tensor], y: Tensor, slab: _Slab) -> None:
    """inputs: [rows, in / per_byte] for each plane; y: [rows, outputs]"""
    codes, book, width = slab.codes, slab.codes.book, slab.codes.values.shape[2]
    tile, columns = code_tiles.for_expanding(codes), code_tiles.CUBE_COLUMNS
    code_tiles.join_tasks(2)
    tile.set_by_group()
    scale, *zeros = (
        widen(slab.of(codes.scale, [codes.groups, 1], at)) for at in range(1 + book.has_zero)
    )
    products = []
    for x, plane, excess in zip(inputs, slab.planes(tile, 0, width), book.excess, strict=True):
        tile.set()
        levels = _by_group(plane, tile)
        for zero in zeros:
            levels = levels - (zero + -float(book.middle)) * float(excess)
        matrix = round_like(levels * (scale * (book.unit / excess)), x)
        products.append(multiply(x, pypto.reshape(matrix, [slab.size, width]), columns))
    tiles.for_columns(y.shape[0], columns)
    pypto.assemble(total(products), [0, slab.first], y)


def _in_slabs(codes: Codes, step: int, barrier: bool, work: Callable[[_Slab], None]) -> None:
    size = code_tiles.turn_outputs(codes, step)
    turns, rest = divmod(codes.outputs, size)
    for start, count, times in ((0, size, turns), (turns * size, rest, 1))[: 1 + bool(rest)]:
        tiles.for_whole_rows(codes.inputs)  # a view that outlives its function is copied
        first = barrier and not start
        for turn in pypto.loop(times, name="slab", idx_name="slab", submit_before_loop=first):
            work(_Slab(codes, turn * count + start, count, codes.place()))


def _for_one_token(x: Tensor, weights: Sequence[Codes]) -> list[Tensor]:
    keys = [(each.book, each.groups, id(each.order)) for each in weights]
    tokens = {
        key: _Token.of(x, each) for key, each in dict(zip(keys, weights, strict=True)).items()
    }
    results = [pypto.tensor([1, each.outputs, 1], DT_FP32, "product") for each in weights]
    for key, codes, y in zip(keys, weights, results, strict=True):
        tasks = code_tiles.Tasks.of(codes, [each.outputs for each in weights])
        _in_slabs(codes, tasks.summing, y is results[0], partial(tokens[key].multiply, y, tasks))
    return [reshaped(y, [1, y.shape[1]], "product", barrier=y is results[0]) for y in results]


def _planes(x: Tensor, count: int) -> list[Tensor]:
    shape = [x.shape[0], x.shape[1] // count]
    return [x] if count == 1 else [pypto.reshape(each, shape) for each in _dealt(x, [1.0, 1.0])]


def _for_many_tokens(x: Tensor, weights: Sequence[Codes]) -> list[Tensor]:
    rows, keys = x.shape[0], [(each.book.bits, id(each.order)) for each in weights]
    inputs = {
        key: _planes(_in_order(x, each), each.book.per_byte)
        for key, each in dict(zip(keys, weights, strict=True)).items()
    }
    results = [pypto.tensor([rows, each.outputs], DT_FP32, "product") for each in weights]
    for key, codes, y in zip(keys, weights, results, strict=True):
        work = partial(_multiply_expanded, inputs[key], y)
        _in_slabs(codes, code_tiles.CUBE_COLUMNS, y is results[0], work)
    for _ in in_turn("product", barrier=True):
        pass
    return results


def products(x: Tensor, weights: Sequence[Codes]) -> list[Tensor]:
    """x: [rows, in], in the model's dtype -> fp32 [rows, out] for each weight.

    They run side by side between two barriers. An outer loop's turns would otherwise share the
    results' memory, and each task would have an edge from all of the input. The vector tile is left
    as it was.
    """
    with tiles.kept():
        return (_for_one_token if x.shape[0] == 1 else _for_many_tokens)(x, weights)
