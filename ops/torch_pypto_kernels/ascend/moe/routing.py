"""From a router's logits to each token's weight for every expert."""

import math

import pypto
from pypto import DT_FP32, DT_INT32, Tensor

from ..pieces import tiles
from ..pieces.rowwise import sigmoid, softplus, widen
from .spec import Routing

_KEPT, _PICKED = 2.0, 3.0  # where `_marks` starts


def _tile_for_routing(rows: int, experts: int) -> None:
    """A sort takes eight times its input's room."""
    pypto.set_vec_tile_shapes(tiles.even(rows, 2048 // experts), experts + -experts % 8)


def softmax(x: Tensor) -> Tensor:
    weights = pypto.exp(x - pypto.amax(x, dim=-1, keepdim=True))
    return weights / pypto.sum(weights, dim=-1, keepdim=True)


def _sqrt_softplus(x: Tensor) -> Tensor:
    return pypto.sqrt(softplus(x))


_SCORINGS = {"softmax": softmax, "sigmoid": sigmoid, "sqrt_softplus": _sqrt_softplus}


def _marks(indices: Tensor, shape: list[int], start: float) -> Tensor:
    """`start`, plus how often each column is named.

    PyPTO 0.2.0 merges equal `full` ops, though a scatter then writes to one in place. So no other
    in the kernel may have the value `start`.
    """
    # Neither a caller's indices nor those of a sort that met NaN can be trusted.
    within = pypto.minimum(pypto.maximum(pypto.cast(indices, DT_FP32), 0.0), shape[1] - 1.0)
    indices = pypto.cast(within, DT_INT32)
    return pypto.scatter(pypto.full(shape, start, DT_FP32), 1, indices, 1.0, reduce="add")


def _within_best_groups(routing: Routing, choice: Tensor) -> Tensor:
    rows, experts = choice.shape
    shape = [rows, routing.groups, experts // routing.groups]
    grouped = pypto.reshape(choice, shape)
    pypto.set_vec_tile_shapes(1, routing.groups, shape[2] + -shape[2] % 8)
    if routing.ranked_by == 1:
        worth = pypto.amax(grouped, dim=-1, keepdim=True)
    else:
        worth = pypto.sum(pypto.topk(grouped, 2, -1)[0], dim=-1, keepdim=True)
    worth = pypto.reshape(pypto.expand_clone(worth, shape), choice.shape)
    _tile_for_routing(rows, experts)
    kept = _marks(pypto.topk(worth, routing.top_groups * shape[2], -1)[1], choice.shape, _KEPT)
    return pypto.where(pypto.gt(kept, _KEPT), choice, -math.inf)


def route(
    routing: Routing, logits: Tensor, bias: Tensor | None, chosen: Tensor | None, held: int
) -> tuple[Tensor, Tensor]:
    """logits: [rows, experts] -> [rows, held]: each expert's weight, and how often it is chosen."""
    rows, experts = logits.shape
    _tile_for_routing(rows, experts)
    scores = _SCORINGS[routing.scoring](logits)
    if chosen is None:
        choice = scores if bias is None else scores + widen(bias)
        if routing.top_groups < routing.groups:
            choice = _within_best_groups(routing, choice)
        chosen = pypto.topk(choice, routing.top_experts, -1)[1]
    picks = _marks(chosen, logits.shape, _PICKED) - _PICKED
    weights = scores * picks
    if routing.normalize:
        weights = weights / (pypto.sum(weights, dim=-1, keepdim=True) + 1e-20)
    if held < experts:
        corner = [0, routing.first_expert]
        weights, picks = (pypto.view(x, [rows, held], corner) for x in (weights, picks))
    return weights * routing.routed_scale, picks


def distinct(picks: Tensor, most: int) -> Tensor:
    """picks: [rows, held] -> int32 [1, at most `most`], with the chosen experts first.

    An entry is an expert's number, plus `held` if it is chosen.
    """
    held = picks.shape[1]
    used = pypto.minimum(pypto.amax(picks, dim=0, keepdim=True), 1.0)
    pypto.set_vec_tile_shapes(held + -held % 8)
    numbers = pypto.reshape(pypto.arange(0.0, float(held), 1.0), [1, held])
    tiles.for_choice(held)
    return pypto.cast(pypto.topk(used * float(held) + numbers, min(most, held), -1)[0], DT_INT32)
