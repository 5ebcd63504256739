"""A mixture of experts: Qwen3-MoE and DeepSeek.

`experts_in_weight` holds each expert's gate rows and then its up rows. `gate_weight`, `up_weight`
and `down_weight` are the shared expert, and the sigmoid of `shared_gate_weight`'s output scales it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapters import ADAPTERS
from ..checks import given_together, require
from ..contract import Contract
from ..operands import Kind, Operands, Spec
from ..reference import mlp, model_norm, project, swiglu, with_residual
from ..selection import top
from ..weights import expert

SCORINGS = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


def _choose(call: Operands, scores: Tensor) -> Tensor:
    choice = scores if call.choice_bias is None else scores + call.choice_bias
    if call.top_groups < call.groups:
        grouped = choice.unflatten(1, (call.groups, -1))
        best = top(grouped.topk(call.ranked_by).values.sum(2), call.top_groups)
        kept = (best[..., None] == torch.arange(call.groups, device=best.device)).any(1)
        choice = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    return top(choice, call.top_experts)


def _route(call: Operands, normed: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights."""
    scores = SCORINGS[call.scoring](project(call, call.router, normed))
    chosen = _choose(call, scores) if call.chosen is None else call.chosen.long()
    chosen = chosen.clamp(0, scores.shape[1] - 1)
    weights = scores.gather(1, chosen)
    if call.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return chosen, weights * call.routed_scale


def mixture(call: Operands, normed: Tensor) -> Tensor:
    chosen, weights = _route(call, normed)
    out = torch.zeros_like(normed) if call.gate is None else mlp(call, normed)
    if call.shared_gate is not None:
        out = out * project(call, call.shared_gate, normed).sigmoid()
    local = chosen - call.first_expert
    for index in local.unique().tolist():
        if 0 <= index < len(call.experts_in.values):
            tokens, places = (local == index).nonzero(as_tuple=True)
            gate, up = project(call, expert(call.experts_in, index), normed[tokens]).chunk(2, 1)
            inner = swiglu(gate, up, call.swiglu_limit)
            result = project(call, expert(call.experts_out, index), inner)
            out.index_add_(0, tokens, result * weights[tokens, places, None])
    return out


def _normed_mixture(call: Operands, x: Tensor) -> Tensor:
    return mixture(call, model_norm(call, x, call.mlp_norm, call.eps, call.mlp_norm_bias))


def _output_moe(call: Operands) -> Tensor:
    residual = call.hidden + project(call, call.o, call.attended)
    return (residual + _normed_mixture(call, residual)).to(call.dtype())


def relate(call: Operands, sizes: dict[str, int]) -> None:
    experts, held, inner = sizes["experts"], sizes["held"], sizes["expert_inner"]
    given_together(call, "gate_weight up_weight down_weight")
    require(
        call.shared_gate is None or call.gate is not None,
        "shared_gate_weight is given, and so gate_weight must be too",
    )
    require(
        sizes["2*expert_inner"] == 2 * inner,
        f"experts_in_weight has {sizes['2*expert_inner']} rows an expert, and experts_out_weight "
        f"needs twice {inner}",
    )
    require(
        call.scoring in SCORINGS,
        f"scoring must be one of {', '.join(SCORINGS)} and is {call.scoring!r}",
    )
    require(
        0 <= call.first_expert <= experts - held,
        f"first_expert is {call.first_expert} and {held} are held, of router_weight's {experts}",
    )
    require(
        1 <= call.top_groups <= call.groups and experts % call.groups == 0,
        f"top_groups={call.top_groups} of groups={call.groups} do not fit {experts} experts",
    )
    each = experts // call.groups
    require(call.ranked_by in (1, 2), f"ranked_by must be 1 or 2 and is {call.ranked_by}")
    require(
        call.top_groups == call.groups or each >= call.ranked_by,
        f"groups is {call.groups}, and a group is ranked by its best two of {each} experts",
    )
    require(
        1 <= call.top_experts <= call.top_groups * each,
        f"top_experts is {call.top_experts}, of {call.top_groups * each} to choose from",
    )
    require(
        sizes.setdefault("top_experts", call.top_experts) == call.top_experts,
        f"chosen has {sizes['top_experts']} columns, and top_experts is {call.top_experts}",
    )


REQUIRED = "router_weight experts_in_weight experts_out_weight top_experts"
OPTIONS = (
    "scoring normalize routed_scale choice_bias groups top_groups chosen first_expert swiglu_limit "
    "gate_weight up_weight down_weight eps executor experts_in_weight_scale "
    "experts_out_weight_scale gate_weight_scale up_weight_scale down_weight_scale"
)
_LATER = f"zero_centered shared_gate_weight {ADAPTERS} ranked_by"

OUTPUT_MOE = Contract(
    "output_moe",
    f"hidden attended o_weight mlp_norm {REQUIRED}",
    f"{OPTIONS} mlp_norm_bias o_bias o_weight_scale",
    Spec("tokens hidden"),
    _output_moe,
    (relate,),
    ends_layer=True,
    later=_LATER,
)
MOE_BLOCK = Contract(
    "moe_block",
    f"hidden mlp_norm {REQUIRED}",
    f"{OPTIONS} mlp_norm_bias residual",
    Spec("tokens hidden", Kind.FLOAT32),
    lambda call: with_residual(call, _normed_mixture(call, call.hidden)),
    (relate,),
    ends_layer=True,
    later=_LATER,
)

CONTRACTS = (OUTPUT_MOE, MOE_BLOCK)
