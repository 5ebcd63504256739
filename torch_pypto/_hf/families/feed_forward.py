"""Reads a layer's SwiGLU MLP or its mixture of experts."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import activations

from ..._runtime.errors import DeclinedError, Reason
from ..parallel import COLUMNS, EXPERTS, ROWS, style_of
from ..quantization.modules import Int8Experts
from . import implementations
from .layer import Named
from .reading import Reading, joined

_SILU = nn.SiLU, activations.SiLUActivation
_SCORINGS: dict[type, str] = {nn.Sigmoid: "sigmoid"}
if hasattr(activations, "SqrtSoftplusActivation"):
    _SCORINGS[activations.SqrtSoftplusActivation] = "sqrt_softplus"
# What transformers' functions for experts may be told of them, and what the ops compute.
_PLAIN_EXPERTS = {
    "has_gate": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "is_transposed": False,
}
_OF_OTHER_EXPERTS = "up_proj up_proj_bias gate_up_proj_bias down_proj_bias _apply_post_expert_norm"


class FeedForward(NamedTuple):
    named: Named
    is_mixture: bool
    is_split: bool
    expert_table: Tensor | None = None


def _limit(r: Reading, module: Any) -> Named:
    limit = r.value(module, "limit") if r.reads(module, "limit") else None
    return {} if limit is None else {"swiglu_limit": limit}


def _mlp(r: Reading, owner: Any, name: str) -> Named:
    mlp = r.child(owner, name, "MLP")
    r.activation(mlp, "act_fn", _SILU)
    return joined(
        r.linear(mlp, "gate_proj", "gate", COLUMNS),
        r.linear(mlp, "up_proj", "up", COLUMNS),
        r.linear(mlp, "down_proj", "down", ROWS),
        _limit(r, mlp),
    )


def _routing(r: Reading, router: Any) -> Named:
    """A router is known by the attributes that its code reads."""
    named = r.tensors(router, router_weight="weight", choice_bias="e_score_correction_bias")
    named |= {"top_experts": r.value(router, "top_k"), "scoring": "softmax", "normalize": True}
    r.expect(router, hidden_dim=named["router_weight"].shape[-1])
    if r.reads(router, "norm_topk_prob"):
        named["normalize"] = bool(r.value(router, "norm_topk_prob"))
    if r.reads(router, "routed_scaling_factor"):
        named["routed_scale"] = float(r.value(router, "routed_scaling_factor"))
    if r.reads(router, "num_group"):
        r.expect(router, num_experts=len(named["router_weight"]))
        groups, top_groups = r.value(router, "num_group"), r.value(router, "topk_group")
        named |= {"scoring": "sigmoid", "groups": groups, "top_groups": top_groups}
    if r.reads(router, "score_fn"):
        named["scoring"] = _SCORINGS[r.activation(router, "score_fn", list(_SCORINGS))]
    return named


def _experts(r: Reading, block: Any) -> tuple[Any, Named]:
    experts = r.child(block, "experts", "Experts", Int8Experts, style=EXPERTS)
    if type(experts) is not Int8Experts:
        name = r.value(experts, "config._experts_implementation")
        for code in implementations.experts(name, type(experts), r.watch):
            r.depend_on(code, experts)
        r.activation(experts, "act_fn", _SILU)
        r.expect(experts, **{n: x for n, x in _PLAIN_EXPERTS.items() if r.reads(experts, n)})
        r.ignore(experts, "_is_expert_parallel", *_OF_OTHER_EXPERTS.split())
    held = r.tensors(
        experts,
        experts_in_weight="gate_up_proj",
        experts_out_weight="down_proj",
        experts_in_weight_scale="gate_up_proj_scale",
        experts_out_weight_scale="down_proj_scale",
    )
    if r.reads(experts, "num_experts"):
        r.expect(experts, num_experts=len(held["experts_in_weight"]))
    return experts, held


def _mixture(r: Reading, block: Any) -> FeedForward:
    router = r.child(block, "gate", "TopKRouter", "TopkRouter", "HashRouter")
    if r.reads(block, "is_hash"):
        r.expect(block, is_hash=r.is_a(router, "HashRouter"))
    experts, held = _experts(r, block)
    routing, limit = _routing(r, router), _limit(r, experts)
    shared = _mlp(r, block, "shared_experts") if r.reads(block, "shared_experts") else {}
    if shared and shared.get("swiglu_limit") != limit.get("swiglu_limit"):
        raise DeclinedError(Reason.PATTERN, "routed and shared experts differ in their limit")
    routing |= limit
    shared_is_split, is_split = r.split.finish(), r.split.group is not None
    if is_split:
        count, rank, size = len(routing["router_weight"]), r.split.rank, r.split.size
        first, last = count * rank // size, count * (rank + 1) // size
        routing["first_expert"] = first
        if style_of(experts) is None:  # every rank has them all, and need read only its share
            held = {name: tensor[first:last] for name, tensor in held.items()}
        if rank and not shared_is_split:
            shared = {}
    elif len(held["experts_in_weight"]) != len(routing["router_weight"]):
        raise DeclinedError(Reason.PATTERN, "the router chooses among other experts than there are")
    return FeedForward(joined(routing, held, shared), True, is_split, r.tensor(router, "tid2eid"))


def read(r: Reading, layer: Any) -> FeedForward:
    if r.is_a(r.get(layer, "mlp"), "MoE", "SparseMoeBlock"):
        return _mixture(r, r.child(layer, "mlp", "MoE", "SparseMoeBlock"))
    return FeedForward(_mlp(r, layer, "mlp"), False, r.split.finish())
