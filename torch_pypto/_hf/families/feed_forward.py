"""Reads a layer's SwiGLU MLP or its mixture of experts."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import activations

from ..._ops.operands import Operands
from ..._runtime.errors import DeclinedError, Reason
from ..parallel import COLUMNS, EXPERTS, ROWS, style_of
from ..quantization.modules import QuantizedExperts
from . import implementations
from .reading import Reading

_MIXTURES = "MoE", "Moe", "SparseMoeBlock"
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
    call: Operands
    is_mixture: bool
    is_split: bool
    expert_table: Tensor | None = None


def _limit(r: Reading, module: Any) -> float | None:
    return r.value(module, "limit") if r.reads(module, "limit") else None


def _mlp(r: Reading, owner: Any, name: str) -> Operands:
    mlp = r.child(owner, name, "MLP")
    r.activation(mlp, "act_fn", _SILU)
    return Operands(
        gate=r.linear(mlp, "gate_proj", COLUMNS),
        up=r.linear(mlp, "up_proj", COLUMNS),
        down=r.linear(mlp, "down_proj", ROWS),
        swiglu_limit=_limit(r, mlp),
    )


def _groups(r: Reading, router: Any, experts: int) -> Operands:
    r.expect(router, num_experts=experts)
    return Operands(groups=r.value(router, "num_group"), top_groups=r.value(router, "topk_group"))


def _routing(r: Reading, router: Any) -> Operands:
    """A router is known by the attributes that its code reads."""
    call = Operands(
        router=r.weight(router),
        choice_bias=r.tensor(router, "e_score_correction_bias"),
        top_experts=r.value(router, "top_k"),
        normalize=True,
    )
    r.expect(router, hidden_dim=call.router.values.shape[-1])
    if r.reads(router, "norm_topk_prob"):
        call.normalize = bool(r.value(router, "norm_topk_prob"))
    if r.reads(router, "routed_scaling_factor"):
        call.routed_scale = float(r.value(router, "routed_scaling_factor"))
    if r.reads(router, "topk_method"):
        call.normalize = False
        if r.value(router, "topk_method") == "greedy":
            r.ignore(router, "num_experts", "num_group", "topk_group")
        else:
            r.expect(router, topk_method="group_limited_greedy")
            call |= _groups(r, router, len(call.router.values)) | Operands(ranked_by=1)
    elif r.reads(router, "num_group"):
        call |= _groups(r, router, len(call.router.values)) | Operands(scoring="sigmoid")
    if r.reads(router, "score_fn"):
        call.scoring = _SCORINGS[r.activation(router, "score_fn", list(_SCORINGS))]
    return call


def _experts(r: Reading, block: Any) -> tuple[Any, Operands]:
    experts = r.child(block, "experts", "Experts", QuantizedExperts, style=EXPERTS)
    if type(experts) is not QuantizedExperts:
        name = r.value(experts, "config._experts_implementation")
        for code in implementations.experts(name, type(experts), r.watch):
            r.depend_on(code, experts)
        r.activation(experts, "act_fn", _SILU)
        r.expect(experts, **{n: x for n, x in _PLAIN_EXPERTS.items() if r.reads(experts, n)})
        r.ignore(experts, "_is_expert_parallel", *_OF_OTHER_EXPERTS.split())
    held = Operands(
        experts_in=r.weight(experts, "gate_up_proj"),
        experts_out=r.weight(experts, "down_proj"),
        swiglu_limit=_limit(r, experts),
    )
    if r.reads(experts, "num_experts"):
        r.expect(experts, num_experts=len(held.experts_in.values))
    return experts, held


def _shared(r: Reading, block: Any) -> Operands | None:
    if r.reads(block, "shared_expert_gate"):
        gate = r.linear(block, "shared_expert_gate")
        return _mlp(r, block, "shared_expert") | Operands(shared_gate=gate)
    return _mlp(r, block, "shared_experts") if r.reads(block, "shared_experts") else None


def _mixture(r: Reading, block: Any) -> FeedForward:
    router = r.child(block, "gate", "TopKRouter", "TopkRouter", "HashRouter")
    if r.reads(block, "is_hash"):
        r.expect(block, is_hash=r.is_a(router, "HashRouter"))
    experts, held = _experts(r, block)
    routing = _routing(r, router)
    shared = _shared(r, block)
    if shared and shared.swiglu_limit != held.swiglu_limit:
        raise DeclinedError(Reason.PATTERN, "routed and shared experts differ in their limit")
    shared_is_split, is_split = r.split.finish(), r.split.group is not None
    if is_split:
        count, rank, size = len(routing.router.values), r.split.rank, r.split.size
        first, last = count * rank // size, count * (rank + 1) // size
        routing.first_expert = first
        if style_of(experts) is None:  # every rank has them all, and need read only its share
            held = held.map(lambda tensor: tensor[first:last])
        if rank and not shared_is_split:
            shared = None
    elif len(held.experts_in.values) != len(routing.router.values):
        raise DeclinedError(Reason.PATTERN, "the router chooses among other experts than there are")
    call = routing | held | (shared or Operands())
    return FeedForward(call, True, is_split, r.tensor(router, "tid2eid"))


def read(r: Reading, layer: Any) -> FeedForward:
    if r.is_a(r.get(layer, "mlp"), *_MIXTURES):
        return _mixture(r, r.child(layer, "mlp", *_MIXTURES))
    return FeedForward(_mlp(r, layer, "mlp"), False, r.split.finish())
