"""The kernels of a mixture of experts.

A run of tokens goes through each expert that any of them chose, once. So an expert's weights are
read once however many chose it, and not at all if none did.

An expert's rows follow the one before's: `experts_in_weight` is [held * 2 * inner, hidden]. `real`
is fp32 [tokens, 1], and 0 for the bucket's padding. `count` is [real tokens]; only its shape is
read.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..spec import KernelSpec, Routing
from . import tiles
from .latent_pieces import project_narrow
from .paged_rows import side_by_side
from .pieces import Input, Projection, apply, normed_input, project, round_like, swiglu, widen
from .routing import distinct, route
from .tensors import Rows, Scalar, Tensors, chunks, least


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = pypto.minimum(gate, limit), pypto.maximum(pypto.minimum(up, limit), -limit)
    return swiglu(gate, up)


def _outputs(projection: Projection, first: Scalar, count: int) -> Projection:
    """As `Projection.part`, for a computed `first`.

    Unless told, PyPTO derives a view's valid shape from its address, and then evaluates that in
    later tasks, which cannot read `first`.
    """
    shape = [count, projection.weight.shape[1]]
    weight = pypto.view(projection.weight, shape, [first, 0], valid_shape=shape)
    if projection.scale is None:
        return Projection(weight)
    scale = pypto.view(projection.scale, [1, count], [0, first], valid_shape=[1, count])
    return Projection(weight, None, scale)


class _Plan(NamedTuple):
    x: Input
    gates: Tensor  # [rows, held]: each expert's weight, or 0
    order: Tensor  # as `distinct` gives it
    experts: Tensor  # the same, as plain numbers of experts


def _add_expert(t: Tensors, routing: Routing, plan: _Plan, turn: Scalar, total: Tensor) -> None:
    rows, hidden = total.shape
    held = plan.gates.shape[1]
    pypto.set_vec_tile_shapes(1, 8)  # reading a computed scalar is a vector operation
    entry = plan.order[0, turn]
    expert, used = entry % held, entry // held
    inward, outward = (Projection.named(t, name) for name in ("experts_in", "experts_out"))
    inner = outward.weight.shape[1]

    def product(x: Input, projection: Projection, first: int, count: int) -> Tensor:
        """Onto `count` of the expert's outputs. A token's experts run side by side.

        PyPTO compiles tasks that look alike once, and with them whatever is added to a computed
        scalar in an address. So each task reads a scalar of its own that is its whole address.
        """
        each = projection.weight.shape[0] // held
        widths = [count] * (each // count * routing.top_experts)
        is_int8, parts = projection.scale is not None, []
        columns = tiles.columns_for(rows, widths, is_int8, evenly=projection is outward)
        for at in range(0, count, columns):
            pypto.set_vec_tile_shapes(1, 8)
            start = pypto.view(plan.experts, [1, 1], [0, turn]) * each + (first + at)
            part = _outputs(projection, start[0, 0], min(columns, count - at))
            tiles.for_columns(rows, columns)
            parts.append(apply(x, part, columns, used))
        return side_by_side(parts)

    gate, up = (product(plan.x, inward, first, inner) for first in (0, inner))
    gated = Input.of(_clamped_swiglu(gate, up, routing.swiglu_limit), outward)
    y = product(gated, outward, 0, hidden)
    weight = pypto.view(plan.gates, [rows, 1], [0, expert], valid_shape=[rows, 1])
    weight = pypto.expand_clone(weight, [rows, hidden])
    total[:] = total + pypto.where(pypto.eq(weight, 0.0), 0.0, y * weight)


def _plan(t: Tensors, routing: Routing, rows: Rows, normed: Tensor, like: Tensor) -> _Plan:
    pypto.set_semantic_label("router")
    held = t.experts_out_weight.shape[0] // normed.shape[1]
    tiles.for_whole_rows(normed.shape[1])
    x = Input.of(normed, Projection.named(t, "experts_in"))
    chosen = rows.of(t.chosen) if "chosen" in vars(t) else None
    logits = project_narrow(normed, t.router_weight, like)
    gates, picks = route(routing, logits, vars(t).get("choice_bias"), chosen, held)
    gates, picks = gates * rows.of(t.real), picks * rows.of(t.real)
    order = distinct(picks, rows.size * routing.top_experts)
    entries = pypto.cast(order, DT_FP32)
    experts = pypto.where(pypto.lt(entries, float(held)), entries, entries - float(held))
    return _Plan(x, gates, order, pypto.cast(experts, DT_INT32))


def with_shared(t: Tensors, routing: Routing, normed: Tensor, residual: Tensor | None) -> Tensor:
    if "gate_weight" not in vars(t):
        tiles.for_whole_rows(normed.shape[1])
        return pypto.full(normed.shape, 0.0, DT_FP32) if residual is None else residual + 0.0
    pypto.set_semantic_label("experts")
    tiles.for_whole_rows(normed.shape[1])
    gate, up = project(normed, *(Projection.named(t, name) for name in ("gate", "up")))
    (y,) = project(_clamped_swiglu(gate, up, routing.swiglu_limit), Projection.named(t, "down"))
    if y.shape[0] == 1:  # no barrier follows, so its tiles must be even
        tiles.for_whole_rows(y.shape[1])
        return y + (0.0 if residual is None else residual)
    return y if residual is None else y + residual


def mixture(
    t: Tensors,
    spec: KernelSpec,
    like: Tensor,
    inputs: Callable[[Rows], tuple[Tensor, Tensor | None]],
    store: Callable[[Rows, Tensor], None],
) -> None:
    """`inputs` gives fp32 [rows, hidden]: the normalised input, and what to add to the result.

    `store` takes the fp32 result. `like` has the model's dtype.
    """
    routing, tokens = spec.routing, t.real.shape[0]
    assert routing is not None

    def loop(count: Scalar, name: str, barrier: bool = False) -> Iterator[Scalar]:
        """Runs of tokens share their temporaries' memory, so they must not overlap."""
        barrier = barrier or not isinstance(tokens, int)
        yield from pypto.loop(count, name=name, idx_name=name, submit_before_loop=barrier)

    def start(rows: Rows, total: Tensor) -> _Plan:
        normed, residual = inputs(rows)
        total[:] = with_shared(t, routing, normed, residual)
        return _plan(t, routing, rows, normed, like)

    for rows in chunks(tokens, spec.rows, "mixture"):
        total = pypto.tensor([rows.size, t.router_weight.shape[1]], DT_FP32, "total")
        for _ in loop(1, "route"):
            plan = start(rows, total)
        # A loop's bounds are read before any task has run, so this one covers the worst case.
        most = (t.count.shape[0] - rows.first) * routing.top_experts
        # One barrier is cheaper than an edge from each row of the input to each expert's tasks.
        for turn in loop(least(most, plan.order.shape[1]), "expert", barrier=rows.size > 1):
            pypto.set_semantic_label("experts")
            _add_expert(t, routing, plan, turn, total)
        for _ in loop(1, "mixed"):
            pypto.set_semantic_label("experts")
            tiles.for_whole_rows(total.shape[1])
            store(rows, total)


def _normed(t: Tensors, spec: KernelSpec, x: Tensor) -> Tensor:
    return normed_input(x, t.mlp_norm, spec.eps, t.mlp_norm_bias)


def output_moe(t: Tensors, spec: KernelSpec) -> None:
    def inputs(rows: Rows) -> tuple[Tensor, Tensor]:
        pypto.set_semantic_label("output")
        (mixed,) = project(rows.of(t.attended), Projection.named(t, "o"))
        tiles.for_whole_rows(mixed.shape[1])
        residual = mixed + widen(rows.of(t.hidden))
        return _normed(t, spec, residual), residual

    mixture(t, spec, t.hidden, inputs, lambda rows, y: rows.store(round_like(y, t.out), t.out))


def moe_block(t: Tensors, spec: KernelSpec) -> None:
    def inputs(rows: Rows) -> tuple[Tensor, Tensor | None]:
        pypto.set_semantic_label("router")
        tiles.for_whole_rows(t.hidden.shape[1])
        x = widen(rows.of(t.hidden))
        return _normed(t, spec, x), x if spec.residual else None

    mixture(t, spec, t.hidden, inputs, lambda rows, y: rows.store(y + 0.0, t.out))


KERNELS: dict[str, Callable[[Tensors, KernelSpec], None]] = {
    "output_moe": output_moe,
    "moe_block": moe_block,
}
