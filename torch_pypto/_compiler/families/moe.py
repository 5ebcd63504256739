"""The arguments of a mixture of experts, and the op that ends a layer with one."""

import torch
from torch.fx import Node

from ..._ops.families import moe
from ..graph import nodes
from ..graph.builder import Builder
from ..graph.elements import Element
from ..graph.indices import Axis
from ..patterns.feed_forward import Mixture
from ..patterns.stages import Back, Block
from .arguments import (
    Named,
    check_dtypes,
    float_weights,
    model_or_fp32,
    projection_arguments,
    shaped_like,
    token_matrix,
)
from .gqa.fusions import Fusion, block_arguments, output_arguments


def mixture_operands(mixture: Mixture, dtype: torch.dtype) -> list[Node]:
    """What a Fusion takes from the graph for it. Declines weights that are not of `dtype`."""
    stacks, shared = (mixture.experts.gate_up, mixture.experts.down), mixture.shared
    check_dtypes(dtype, *(stack.weight for stack in stacks if stack.scale is None))
    if shared:
        check_dtypes(dtype, *float_weights(shared.gate, shared.up, shared.down))
    choice = mixture.routing.choice
    return [choice.node] if isinstance(choice, Element) else []


def mixture_arguments(b: Builder, mixture: Mixture, rows: list[Axis], dtype: torch.dtype) -> Named:
    route, found, shared = mixture.routing, mixture.experts, mixture.shared
    named: Named = {
        "router_weight": model_or_fp32(b, route.router.weight, dtype),
        "experts_in_weight": found.gate_up.weight,
        "experts_in_weight_scale": found.gate_up.scale,
        "experts_out_weight": found.down.weight,
        "experts_out_weight_scale": found.down.scale,
        "top_experts": route.slot.size,
        "scoring": route.scoring,
        "normalize": route.normalize,
        "routed_scale": route.scale,
        "first_expert": mixture.first_expert,
        "swiglu_limit": found.limit,
    }
    if shared:
        named |= projection_arguments(b, dtype, gate=shared.gate, up=shared.up, down=shared.down)
    if isinstance(choice := route.choice, Element):
        return named | {"chosen": token_matrix(b, choice, rows, route.slot, torch.int64)}
    return named | {
        "choice_bias": model_or_fp32(b, choice.bias, dtype),
        "groups": choice.groups,
        "top_groups": choice.top_groups,
    }


def output_moe(back: Back, mixture: Mixture) -> Fusion:
    dtype = nodes.value(back.out).dtype
    check_dtypes(dtype, *float_weights(back.o))
    return Fusion(
        moe.OUTPUT_MOE,
        back.out,
        [back.hidden.node, back.o.x.node],
        mixture_operands(mixture, dtype),
        lambda b: output_arguments(b, back) | mixture_arguments(b, mixture, back.rows, dtype),
        shaped_like(back.out),
    )


def moe_block(block: Block, mixture: Mixture) -> Fusion:
    return Fusion(
        moe.MOE_BLOCK,
        block.out,
        [block.norm.x.node, mixture.x.node],
        mixture_operands(mixture, block.dtype),
        lambda b: (
            block_arguments(b, block) | mixture_arguments(b, mixture, block.rows, block.dtype)
        ),
        shaped_like(block.out),
    )
