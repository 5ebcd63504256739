"""The arguments of a mixture of experts, and the op that ends a layer with one."""

import torch
from torch.fx import Node

from ..._ops.families import moe
from ..._ops.weights import FLOAT
from ..graph import nodes
from ..graph.builder import Builder
from ..graph.elements import Element
from ..graph.indices import Axis
from ..passes.matching import Matcher
from ..passes.region import Fusion
from ..patterns.feed_forward import Mixture
from ..patterns.stages import Back, Block
from .arguments import (
    Arguments,
    block_arguments,
    check_dtypes,
    float_weights,
    mlp_arguments,
    model_or_fp32,
    output_arguments,
    plain_weight,
    shaped_like,
    token_matrix,
    weight,
)


def mixture_operands(mixture: Mixture, dtype: torch.dtype) -> list[Node]:
    """What a Fusion takes from the graph for it. Declines weights that are not of `dtype`."""
    stacks, shared = (mixture.experts.gate_up, mixture.experts.down), mixture.shared
    check_dtypes(dtype, *(stack.values for stack in stacks if stack.format is FLOAT))
    if shared:
        check_dtypes(dtype, *float_weights(*shared.projections))
    choice = mixture.routing.choice
    return [choice.node] if isinstance(choice, Element) else []


def mixture_arguments(
    b: Builder, mixture: Mixture, rows: list[Axis], dtype: torch.dtype
) -> Arguments:
    route, found, shared = mixture.routing, mixture.experts, mixture.shared
    named = Arguments(
        router=plain_weight(b, route.router.weight.values, dtype),
        experts_in=found.gate_up,
        experts_out=found.down,
        top_experts=route.slot.size,
        scoring=route.scoring,
        normalize=route.normalize,
        routed_scale=route.scale,
        first_expert=mixture.first_expert,
        swiglu_limit=found.limit,
    )
    if shared:
        named |= mlp_arguments(b, shared, dtype)
    if mixture.shared_gate:
        named |= Arguments(shared_gate=weight(b, mixture.shared_gate, dtype))
    if isinstance(choice := route.choice, Element):
        return named | Arguments(chosen=token_matrix(b, choice, rows, route.slot, torch.int64))
    return named | Arguments(
        choice_bias=None if choice.bias is None else model_or_fp32(b, choice.bias, dtype),
        groups=choice.groups,
        top_groups=choice.top_groups,
    )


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


def match(matcher: Matcher) -> None:
    """Nothing: a mixture is found as the end of the layer that holds it."""
