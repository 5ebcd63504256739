"""The ops that stand for Gated DeltaNet, and their arguments."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from ...._ops.families import gated_delta
from ...._runtime import unpaged
from ...graph import nodes
from ...graph.builder import Builder, aten
from ...graph.indices import Axis
from ...passes.region import Fusion
from ...patterns.feed_forward import Mlp
from ...patterns.stages import Back, whole_input
from ..arguments import (
    Arguments,
    back_arguments,
    check_dtypes,
    float_weights,
    mlp_arguments,
    model_or_fp32,
    shaped_like,
    token_count,
    token_matrix,
    unwritten,
    weight,
)
from ..gqa.fusions import check_back
from .inputs import Inputs
from .mixer import Mixer


def token_factors(mask: Tensor) -> Tensor:
    return mask.float().flatten().contiguous()


def state_slots(sequences: int, used: bool, device: torch.device) -> Tensor:
    """Each sequence's own slot, or none."""
    if used:
        return torch.arange(sequences, dtype=torch.int32, device=device)
    return torch.full((sequences,), -1, dtype=torch.int32, device=device)


def _input_arguments(b: Builder, found: Inputs, rows: list[Axis], dtype: torch.dtype) -> Arguments:
    weights = [weight(b, each, dtype) for each in found.projections]
    qkv, z, beta, a = weights if len(weights) == 4 else (weights[0], None, weights[1], None)
    assert qkv and beta
    return Arguments(
        hidden=token_matrix(b, found.norm.x, rows, found.projections[0].depth, dtype),
        attn_norm=b.parameter(found.norm.weight, dtype),
        in_qkv=qkv,
        in_z=z,
        in_b=beta,
        in_a=a,
        token_mask=found.mask and b.shared(token_factors, b.view(found.mask, rows)),
        eps=found.norm.eps,
        zero_centered=found.norm.zero_centered,
    )


def _input_operands(found: Inputs, dtype: torch.dtype) -> list[Node]:
    check_dtypes(dtype, *float_weights(*found.projections))
    return [found.mask.node] if found.mask else []


def _caches(b: Builder, found: Mixer, like: Tensor) -> list[Node]:
    """Where the graph keeps no states, one slot of each tells the op their sizes."""
    for write in found.states.writes:
        assert write.writer and write.target
        b.replaced[write.writer] = write.target
    axes = found.axes
    window = [1, *nodes.shape(found.kernel)[::2]], like.dtype
    recurrent = [1, axes.heads, axes.key_dim.size, axes.value_dim.size], torch.float32
    return _targets(found) or [b.shared(unwritten, *x, like.device) for x in (window, recurrent)]


def _rule_arguments(b: Builder, found: Mixer, projections: int) -> Arguments:
    like, (writes, resume) = nodes.value(found.out), found.states
    batch, tokens = (b.size(axis.size) for axis in found.axes.rows)
    window, recurrent = _caches(b, found, like)
    targets = b.shared(state_slots, batch, bool(writes), like.device)
    return Arguments(
        conv_kernel=b.call(aten.select.int, found.kernel, 1, 0),
        a_log=model_or_fp32(b, found.a_log, like.dtype),
        dt_bias=model_or_fp32(b, found.dt_bias, like.dtype),
        gated_norm=model_or_fp32(b, found.norm.weight, like.dtype),
        conv_cache=window,
        recurrent_cache=recurrent,
        states_from=b.shared(state_slots, batch, resume, like.device),
        states_to=b.shared(aten.unsqueeze.default, targets, 1),
        query_starts=None
        if tokens == 1
        else b.shared(unpaged.query_starts, batch, tokens, like.device),
        packed=projections == 2,
        qk_eps=found.norm.eps,
    )


def _targets(found: Mixer) -> list[Node]:
    return [write.target for write in found.states.writes if write.target]


def _rule_operands(found: Mixer) -> list[Node]:
    targets = _targets(found)
    check_dtypes(nodes.value(found.out).dtype, found.kernel, *targets[:1])
    check_dtypes(torch.float32, *targets[1:])
    return targets


def delta_front(first: Inputs, found: Mixer) -> Fusion:
    rows, dtype = found.axes.rows, nodes.value(found.out).dtype
    out = whole_input(found.o, rows)
    return Fusion(
        gated_delta.DELTA_FRONT,
        out,
        [first.norm.x.node],
        _input_operands(first, dtype) + _rule_operands(found),
        lambda b: (
            _input_arguments(b, first, rows, dtype)
            | _rule_arguments(b, found, len(first.projections))
        ),
        shaped_like(out),
        found.states.writes,
    )


def delta_layer(front: Fusion, back: Back, mlp: Mlp) -> Fusion:
    dtype = nodes.value(front.out).dtype
    check_back(back, mlp, dtype)
    return replace(
        front,
        contract=gated_delta.DELTA_LAYER,
        out=back.out,
        arguments=lambda b: (
            front.arguments(b) | back_arguments(b, back) | mlp_arguments(b, mlp, dtype)
        ),
        finish=shaped_like(back.out),
    )


def delta_inputs(found: Inputs, rows: list[Axis], out: Node) -> Fusion:
    dtype = nodes.value(out).dtype
    return Fusion(
        gated_delta.DELTA_INPUTS,
        out,
        [found.norm.x.node],
        _input_operands(found, dtype),
        lambda b: _input_arguments(b, found, rows, dtype),
        shaped_like(out),
    )


def delta_output(projected: list[Node], found: Mixer) -> Fusion:
    dtype = nodes.value(found.out).dtype
    check_dtypes(dtype, *projected, *float_weights(found.o))

    def arguments(b: Builder) -> Arguments:
        joined = b.call(aten.cat.default, projected, 2)
        shape = token_count(found.axes.rows), nodes.shape(joined)[2]
        named = Arguments(projected=b.reshape(joined, shape), o=weight(b, found.o, dtype))
        return named | _rule_arguments(b, found, len(projected))

    return Fusion(
        gated_delta.DELTA_OUTPUT,
        found.out,
        projected,
        _rule_operands(found),
        arguments,
        shaped_like(found.out),
        found.states.writes,
    )
