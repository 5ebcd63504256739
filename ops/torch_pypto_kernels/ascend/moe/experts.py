"""Takes tokens through the experts that they choose.

A run of tokens goes through each expert that any of them chose, once. So an expert's weights are
read once however many chose it, and not at all if none did.

An expert's rows follow the one before's: `t.experts_in` has held * 2 * inner outputs. More experts
than a tensor holds come in several banks. `t.real` is fp32 [tokens, 1], and 0 for the bucket's
padding. Of `t.count`, [real tokens], the shape is read.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..pieces import tiles
from ..pieces.grouped.codes import Expert
from ..pieces.projections import Input, Weight, apply, project, project_narrow
from ..pieces.rowwise import sigmoid, swiglu
from ..pieces.tensors import Rows, Scalar, Tensors, chunks, columns_of, least, side_by_side, step
from ..spec import KernelSpec, bank_name
from .routing import distinct, route
from .spec import Routing


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = pypto.minimum(gate, limit), pypto.maximum(pypto.minimum(up, limit), -limit)
    return swiglu(gate, up)


class _Plan(NamedTuple):
    """For one bank of experts."""

    inward: Weight
    outward: Weight
    x: Input
    gates: Tensor  # [rows, held]: each expert's weight, or 0
    order: Tensor  # as `distinct` gives it
    experts: Tensor  # the same, as plain numbers of experts
    shares: Tensor | None  # of a lone token, [experts, 1]: their gates, in that order
    may_skip: bool  # whether to expect entries that no token chose


def _addresses(plan: _Plan, turn: Scalar, outputs: int, firsts: list[int]) -> list[Scalar]:
    """The rows of a stack at which an expert's tasks start, `firsts` from its own first.

    PyPTO compiles tasks that look alike once, and with them whatever is added to a computed
    scalar in an address. So each task reads a scalar of its own, and one task computes them all.
    """
    pypto.set_vec_tile_shapes(1, 8)
    with tiles.as_one_task():
        start = pypto.view(plan.experts, [1, 1], [0, turn]) * outputs
        return [(start + first)[0, 0] for first in firsts]


def _products(
    plan: _Plan, turn: Scalar, x: Input, weight: Weight, count: int
) -> list[list[Tensor]]:
    """Onto each `count` of an expert's outputs, in parts that lie side by side."""
    (rows, held), expert = plan.gates.shape, Expert(plan.order, turn)
    outputs = weight.outputs // held
    firsts = range(0, outputs, count)
    if weight.codes is not None:
        (y,) = project(x, weight._replace(codes=weight.codes.of_expert(expert)))
        return [[pypto.view(y, [rows, count], [0, first])] for first in firsts]
    widths, int8 = [count] * len(firsts), weight.quantizes_inputs
    columns = tiles.columns_for_experts(rows, widths, plan.order.shape[1], int8)
    starts = range(0, count, columns)
    used = expert.read(held)[1] if plan.may_skip else 1
    addresses = iter(_addresses(plan, turn, outputs, [a + b for a in firsts for b in starts]))

    def part(at: int) -> Tensor:
        own = weight.part(next(addresses), min(columns, count - at), computed=True)
        tiles.for_columns(rows, columns)
        return apply(x, own, columns, used)

    return [[*map(part, starts)] for _ in firsts]


def _expert(routing: Routing, plan: _Plan, turn: Scalar) -> list[Tensor]:
    """The parts of fp32 [rows, hidden]. They are anything if no token chose the expert."""
    inward, outward = plan.inward, plan.outward
    gate, up = map(side_by_side, _products(plan, turn, plan.x, inward, outward.inputs))
    gated = Input.of(_clamped_swiglu(gate, up, routing.swiglu_limit), outward)
    return _products(plan, turn, gated, outward, inward.inputs)[0]


def _weighted(y: Tensor, share: Tensor) -> Tensor:
    """share: [rows, 1], and 0 for a row that may hold anything"""
    share = pypto.expand_clone(share, y.shape)
    return pypto.where(pypto.eq(share, 0.0), 0.0, y * share)


def _add_expert(routing: Routing, plan: _Plan, turn: Scalar, total: Tensor) -> None:
    (rows, held), y = plan.gates.shape, side_by_side(_expert(routing, plan, turn))
    corner = [0, Expert(plan.order, turn).read(held)[0]]
    total[:] = total + _weighted(
        y, pypto.view(plan.gates, [rows, 1], corner, valid_shape=[rows, 1])
    )


def _banks(t: Tensors, name: str) -> list[Weight]:
    return [*takewhile(bool, (getattr(t, bank_name(name, n)) for n in itertools.count()))]


def _plans(t: Tensors, routing: Routing, rows: Rows, normed: Tensor) -> Iterator[_Plan]:
    pypto.set_semantic_label("router")
    inwards, outwards = _banks(t, "experts_in"), _banks(t, "experts_out")
    sizes = [each.outputs // normed.shape[1] for each in outwards]
    tiles.for_whole_rows(normed.shape[1])
    x = Input.of(normed, t.experts_in)
    chosen = None if t.chosen is None else rows.of(t.chosen)
    logits = project_narrow(normed, t.router)
    gates, picks = route(routing, logits, t.choice_bias, chosen, sum(sizes))
    gates, picks = gates * rows.of(t.real), picks * rows.of(t.real)
    for inward, outward, held, end in zip(inwards, outwards, sizes, accumulate(sizes), strict=True):
        with tiles.kept():
            own_gates, own_picks = (
                each
                if len(sizes) == 1
                else columns_of(each, Rows(0, rows.size), end - held, held) + 0.0
                for each in (gates, picks)
            )
            order = distinct(own_picks, rows.size * routing.top_experts)
            entries = pypto.cast(order, DT_FP32)
            experts = pypto.where(pypto.lt(entries, float(held)), entries, entries - float(held))
            experts, shares = pypto.cast(experts, DT_INT32), None
            if rows.size == 1:
                shares = pypto.reshape(pypto.gather(own_gates, 1, experts), [order.shape[1], 1])
            may_skip = rows.size > 1 or held < t.router.outputs
            yield _Plan(inward, outward, x, own_gates, order, experts, shares, may_skip)


def with_shared(t: Tensors, routing: Routing, normed: Tensor, residual: Tensor | None) -> Tensor:
    if t.gate is None:
        tiles.for_whole_rows(normed.shape[1])
        return pypto.full(normed.shape, 0.0, DT_FP32) if residual is None else residual + 0.0
    pypto.set_semantic_label("experts")
    tiles.for_whole_rows(normed.shape[1])
    gate, up = project(normed, t.gate, t.up)
    (y,) = project(_clamped_swiglu(gate, up, routing.swiglu_limit), t.down)
    if t.shared_gate is not None:
        logits = project_narrow(normed, t.shared_gate)
        tiles.for_whole_rows(y.shape[1])
        y = y * sigmoid(logits)
    if y.shape[0] == 1:  # no barrier follows, so its tiles must be even
        tiles.for_whole_rows(y.shape[1])
        return y + (0.0 if residual is None else residual)
    return y if residual is None else y + residual


def _mix_for_one(
    routing: Routing, plans: list[_Plan], start: Tensor, store: Callable[[Tensor], None]
) -> None:
    """A token's experts end together, and adding them one by one would be a chain of tasks."""
    shapes = ([plan.order.shape[1], start.shape[1]] for plan in plans)
    results = [pypto.tensor(shape, DT_FP32, "results") for shape in shapes]
    for plan, own in zip(plans, results, strict=True):
        for turn in pypto.loop(own.shape[0], name="expert", idx_name="expert"):
            pypto.set_semantic_label("experts")
            column = 0
            for part in _expert(routing, plan, turn):
                pypto.assemble(part, [turn, column], own)
                column += part.shape[1]
            del part  # PyPTO writes to memory whatever outlives the turn
    for _ in step("mixed", "experts"):
        for plan, own in zip(plans, results, strict=True):
            tiles.for_sum_of_rows(*own.shape)
            start = start + pypto.sum(_weighted(own, plan.shares), dim=0, keepdim=True)
        store(start)


def mixture(
    t: Tensors,
    spec: KernelSpec,
    routing: Routing,
    inputs: Callable[[Rows], tuple[Tensor, Tensor | None]],
    store: Callable[[Rows, Tensor], None],
) -> None:
    """`inputs` gives fp32 [rows, hidden]: the normalised input, and what to add to the result.

    `store` takes the fp32 result.
    """
    tokens = t.real.shape[0]

    def loop(count: Scalar, name: str, barrier: bool = False) -> Iterator[Scalar]:
        """Runs of tokens share their temporaries' memory, so they must not overlap."""
        barrier = barrier or not isinstance(tokens, int)
        yield from pypto.loop(count, name=name, idx_name=name, submit_before_loop=barrier)

    def start(rows: Rows, total: Tensor) -> list[_Plan]:
        normed, residual = inputs(rows)
        total[:] = with_shared(t, routing, normed, residual)
        return [*_plans(t, routing, rows, normed)]

    for rows in chunks(tokens, spec.rows, "mixture"):
        total = pypto.tensor([rows.size, t.router.inputs], DT_FP32, "total")
        for _ in loop(1, "route"):
            plans = start(rows, total)
        if rows.size == 1:
            _mix_for_one(routing, plans, total, partial(store, rows))
            continue
        # A loop's bounds are read before any task has run, so this one covers the worst case.
        most = (t.count.shape[0] - rows.first) * routing.top_experts
        # One barrier is cheaper than an edge from each row of the input to each expert's tasks.
        for plan in plans:
            for turn in loop(least(most, plan.order.shape[1]), "expert", barrier=True):
                pypto.set_semantic_label("experts")
                _add_expert(routing, plan, turn, total)
        for _ in loop(1, "mixed"):
            pypto.set_semantic_label("experts")
            tiles.for_whole_rows(total.shape[1])
            store(rows, total)
