"""Reads a layer's SwiGLU MLP or its mixture of experts."""

from typing import Any, NamedTuple

from torch import Tensor

from ..._errors import DeclinedError, Reason
from ..int8 import Int8Experts
from ..plan import Named
from ..reading import Reading, joined
from ..sharding import COLUMNS, EXPERTS, ROWS, style_of

_SCORINGS = {"Sigmoid": "sigmoid", "SqrtSoftplusActivation": "sqrt_softplus"}


class FeedForward(NamedTuple):
    named: Named
    is_mixture: bool
    is_split: bool
    expert_table: Tensor | None = None


def _limit(r: Reading, module: Any) -> Named:
    limit = r.value(module, "limit")
    return {} if limit is None else {"swiglu_limit": limit}


def _mlp(r: Reading, owner: Any, name: str) -> Named:
    mlp = r.child(owner, name, "MLP")
    r.silu(mlp)
    return joined(
        r.linear(mlp, "gate_proj", "gate", COLUMNS),
        r.linear(mlp, "up_proj", "up", COLUMNS),
        r.linear(mlp, "down_proj", "down", ROWS),
        _limit(r, mlp),
    )


def _routing(r: Reading, router: Any) -> Named:
    """The routers differ in which attributes they have."""
    named = r.tensors(router, router_weight="weight", choice_bias="e_score_correction_bias")
    scale, groups = r.value(router, "routed_scaling_factor"), r.value(router, "num_group")
    normalize, scoring = r.value(router, "norm_topk_prob"), "sigmoid" if groups else "softmax"
    if (function := r.peek(router, "score_fn")) is not None:
        if type(function).__name__ not in _SCORINGS:
            raise DeclinedError(Reason.PATTERN, f"experts are scored by {type(function).__name__}")
        scoring = _SCORINGS[type(r.child(router, "score_fn", type(function))).__name__]
    return {
        **named,
        "top_experts": r.value(router, "top_k"),
        "scoring": scoring,
        "normalize": "norm_topk_prob" not in router.__dict__ or bool(normalize),
        "routed_scale": 1.0 if scale is None else float(scale),
        "groups": groups or 1,
        "top_groups": r.value(router, "topk_group") or 1,
    }


def _mixture(r: Reading, block: Any) -> FeedForward:
    routers = [name for name in ("TopKRouter", "TopkRouter", "HashRouter") if name in r.classes]
    router = r.child(block, "gate", *routers)
    experts = r.child(block, "experts", "Experts", Int8Experts, style=EXPERTS)
    r.silu(experts)
    held = r.tensors(
        experts,
        experts_in_weight="gate_up_proj",
        experts_out_weight="down_proj",
        experts_in_weight_scale="gate_up_proj_scale",
        experts_out_weight_scale="down_proj_scale",
    )
    routing = joined(_routing(r, router), _limit(r, experts))
    shared = {} if r.peek(block, "shared_experts") is None else _mlp(r, block, "shared_experts")
    shared_is_split, is_split = r.split.finish(), r.split.group is not None
    if is_split:
        count, rank, size = len(routing["router_weight"]), r.split.rank, r.split.size
        first, last = count * rank // size, count * (rank + 1) // size
        routing["first_expert"] = first
        if style_of(experts) is None:  # every rank has them all, and need read only its share
            held = {name: tensor[first:last] for name, tensor in held.items()}
        if rank and not shared_is_split:
            shared = {}
    return FeedForward(joined(routing, held, shared), True, is_split, r.tensor(router, "tid2eid"))


def read(r: Reading, layer: Any) -> FeedForward:
    for name in ("MoE", "SparseMoeBlock"):
        if name in r.classes and type(r.peek(layer, "mlp")) is r.classes[name]:
            return _mixture(r, r.child(layer, "mlp", name))
    return FeedForward(_mlp(r, layer, "mlp"), False, r.split.finish())
