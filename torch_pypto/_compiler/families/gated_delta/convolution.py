"""Recognises a short causal convolution of each channel, and what precedes its tokens."""

from typing import NamedTuple

from torch.fx import Node

from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...graph.indices import ZERO, Axis, Index, at_most
from ...patterns.primitives import mismatch, need, parameter, silu


class Convolved(NamedTuple):
    """`x` is over the tokens, and `state` over `tap`. With no state, zeros precede the tokens.

    `tail`, also over `tap`, is the end of both together if they are that long: the next state.
    """

    x: Element
    kernel: Node
    tap: Axis
    state: Element | None
    tail: Element | None


def is_depthwise(node: Node) -> bool:
    return nodes.name(node) == "conv1d" and nodes.arguments(node)["groups"] != 1


def _after_prefix(
    tracer: Tracer, history: Element, position: Axis, token: Axis, tap: Axis
) -> tuple[Element, Element | None]:
    """The last elements along `position` as the tokens', and the state before them."""
    if position.size == token.size:
        return history.replace(position, token.at), None
    e, detail = tracer.source(history), "the convolution's input does not follow zeros or a state"
    if tracer.op(e) == "pad":
        x, amounts, mode, value = nodes.arguments(e.node).values()
        is_zeros = mode == "constant" and not value and [*amounts[1:]] == [0]
        need(is_zeros and nodes.shape(x)[-1] == token.size, detail, e)
        dim, state = -1, None
    else:
        need(tracer.op(e) == "cat" and len(e.node.all_input_nodes) == 2, detail, e)
        (*states, x), dim = nodes.arguments(e.node).values()
        sizes = [nodes.shape(part)[dim] for part in (*states, x) if nodes.value(part).ndim > 1]
        need(sizes == [tap.size, token.size], detail, e)
        state = e.moved(states[0], dim, tap.at)
    is_whole = (e.at[dim], nodes.shape(e.node)[dim]) == (position.at, position.size)
    need(is_whole and not e.moved(x, dim).depends_on(position), detail, e)
    return e.moved(x, dim, token.at), state


def convolved(
    tracer: Tracer, e: Element, node: Node, batch: Axis, token: Axis, channel: Index
) -> Convolved:
    """`e` as the SiLU of a `channel` of the convolution `node`."""
    detail = "the queries, keys and values are not the SiLU of a convolution's channels, in order"
    out = need(silu(tracer, e), detail, e)
    need(tracer.op(out) and (out.node, out.at[:-1]) == (node, (batch.at, channel)), detail, out)
    history, kernel, bias, stride, padding, dilation, groups = nodes.arguments(node).values()
    channels, _, taps = nodes.shape(kernel)
    tap, position = Axis("tap", taps), Axis("position", nodes.shape(history)[2])
    weight = parameter(
        tracer, Element(kernel, (channel, ZERO, tap.at)), channel, channels, ZERO, tap.at
    )
    if bias or not weight or nodes.shape(weight.node) != (groups, 1, taps):
        raise mismatch("the convolution is not by a weight for each channel and tap alone", out)
    before = position.size - token.size
    is_dense = [*stride] == [*dilation] == [1] and padding[0] in range(taps)
    is_causal = is_dense and out.at[2] == token.at + (before + padding[0] - (taps - 1))
    need(is_causal, "the convolution does not end at each token", out)
    whole = Element(history, (batch.at, channel, position.at))
    x, state = _after_prefix(tracer, whole, position, token, tap)
    tail = Element(history, (batch.at, channel, tap.at + (position.size - taps)))
    is_short = at_most(position.size + 1, taps)
    return Convolved(x, weight.node, tap, state, None if is_short else tail)
