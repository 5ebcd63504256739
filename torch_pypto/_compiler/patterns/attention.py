"""Recognises attention, as one op or as two products around a softmax."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ..._runtime.errors import DeclinedError, Reason
from ..graph import nodes
from ..graph.elements import MOVES, Element, Tracer
from ..graph.indices import Axis, Index
from .primitives import both_orders

_SDPA = "scaled_dot_product_attention"
_SOFTMAX = ("softmax", "_softmax")


class Axes(NamedTuple):
    batch: Axis
    kv_head: Axis
    group: Axis
    token: Axis
    position: Axis
    d: Axis

    @property
    def head(self) -> Index:
        return self.kv_head.at * self.group.size + self.group.at

    @property
    def rows(self) -> list[Axis]:
        return [self.batch, self.token]

    def at(self, third: Axis, fourth: Axis) -> tuple[Index, ...]:
        return self.batch.at, self.head, third.at, fourth.at


class Mask(NamedTuple):
    """Added to the scores: the element itself or, if it is boolean, one of two values."""

    element: Element
    if_true: float = 0.0
    if_false: float = -math.inf


@dataclass(frozen=True)
class Attention:
    """`out`, `query`, `keys` and `values` are the node and operands as the graph has them."""

    axes: Axes
    out: Element
    query: Element
    keys: Element
    values: Element
    scale: float
    mask: Mask | None
    causal: bool = False

    @property
    def value(self) -> Axis:
        """What `out` and `values` have in place of the keys' `d`."""
        return Axis("d", nodes.shape(self.out.node)[3])


def behind_moves(node: Any) -> Any:
    """A guess at the op that computed a node, with no index to check it by."""
    while isinstance(node, Node) and nodes.name(node) in MOVES:
        node = node.all_input_nodes[0]
    return node


def is_attention(node: Node) -> bool:
    if nodes.name(node) in ("matmul", "bmm"):
        return nodes.name(behind_moves(node.args[0])) in _SOFTMAX
    return nodes.name(node) == _SDPA


def _decline(detail: str) -> DeclinedError:
    return DeclinedError(Reason.PATTERN, detail)


def _from_sdpa(node: Node, axes: Axes, value: Axis) -> Attention:
    named = nodes.arguments(node)
    if named["dropout_p"] != 0:
        raise _decline("attention has dropout")
    if named["is_causal"] and (axes.token.size != axes.position.size or named["attn_mask"]):
        raise DeclinedError(Reason.MASK, "is_causal is set, and the keys are not just the queries'")

    def cache(arg: Node, d: Axis) -> Element:
        element = Element(node, axes.at(axes.position, d)).operand(arg)
        grouped = named["enable_gqa"] and nodes.shape(arg)[1] == axes.kv_head.size
        return element.moved(arg, 1, axes.kv_head.at) if grouped else element

    scores, mask = Element(node, axes.at(axes.token, axes.position)), named["attn_mask"]
    scale = axes.d.size**-0.5 if named["scale"] is None else named["scale"]
    return Attention(
        axes,
        Element(node, axes.at(axes.token, value)),
        Element(node, axes.at(axes.token, axes.d)).operand(named["query"]),
        cache(named["key"], axes.d),
        cache(named["value"], value),
        scale,
        mask and Mask(scores.operand(mask)),
        named["is_causal"],
    )


def _split_mask(tracer: Tracer, e: Element) -> tuple[Element, Mask | None]:
    for scores, added in both_orders(tracer.pair(e, "add")):
        if tracer.op(tracer.scaled(scores)[1]) == "matmul":
            is_boolean = nodes.value(added.node).dtype == torch.bool
            return scores, Mask(added, 1.0, 0.0) if is_boolean else Mask(added)
    if (
        tracer.op(e) == "masked_fill"
        and isinstance(fill := e.node.args[2], int | float)
        # Adding such a value leaves as little of the score as replacing it does.
        and fill <= max(-1e9, torch.finfo(nodes.value(e.node).dtype).min)
    ):
        return tracer.input(e), Mask(tracer.input(e, 1), min(fill, -1e30), 0.0)
    return e, None


def _from_products(tracer: Tracer, node: Node, axes: Axes, value: Axis) -> Attention:
    over_scores = axes.at(axes.token, axes.position)
    left, right = node.all_input_nodes
    weights = tracer.source(Element(node, over_scores).operand(left))
    if (
        tracer.op(weights) not in _SOFTMAX
        or weights.at != over_scores
        or weights.node.args[1] not in (-1, 3)
    ):
        raise _decline("the attention weights are not a softmax over the keys")
    scores, mask = _split_mask(tracer, tracer.input(weights))
    scale, scores = tracer.scaled(scores)
    if (
        tracer.op(scores) != "matmul"
        or scores.at != over_scores
        or nodes.shape(scores.node)[3] != axes.position.size
    ):
        raise _decline("the attention scores are not a scaled, masked product of queries and keys")
    query, keys = scores.node.all_input_nodes[0], scores.node.all_input_nodes[-1]
    if nodes.shape(weights.node)[3] != axes.position.size:
        raise _decline("keys and values differ in number")
    axes = axes._replace(d=Axis("d", nodes.shape(query)[-1]))
    return Attention(
        axes,
        Element(node, axes.at(axes.token, value)),
        Element(node, axes.at(axes.token, axes.d)).operand(query),
        Element(node, axes.at(axes.d, axes.position)).operand(keys),
        Element(node, axes.at(axes.position, value)).operand(right),
        scale,
        mask,
    )


def uneven_attention(tracer: Tracer, node: Node) -> Attention:
    """Like `attention`, where the values and the result have their own size, along `value`."""
    operands = [arg for arg in node.args[:3] if isinstance(arg, Node)]
    if any(len(nodes.shape(each)) != 4 for each in (node, *operands)):
        raise _decline("attention is not over [batch, heads, tokens, head_dim]")
    batch, heads, tokens, head_dim = nodes.shape(node)
    is_sdpa, context = nodes.name(node) == _SDPA, nodes.shape(operands[-1])[2]
    if not isinstance(heads, int) or not isinstance(head_dim, int):
        raise _decline("the number or size of the heads is symbolic")
    key_dim = nodes.shape(operands[0])[3] if is_sdpa else head_dim
    counts = [nodes.shape(each)[1] for each in operands[1:]]
    if is_sdpa and nodes.arguments(node)["enable_gqa"] and counts[0] != counts[1]:
        raise _decline("keys and values differ in their number of heads")
    for group in (
        n for n in range(heads, 0, -1) if heads % n == 0 and counts[0] in (1, heads, heads // n)
    ):
        sizes = (batch, heads // group, group, tokens, context, key_dim)
        axes, value = Axes(*map(Axis, Axes._fields, sizes)), Axis("d", head_dim)
        read = _from_sdpa if is_sdpa else partial(_from_products, tracer)
        found = read(node, axes, value)
        if not any(tracer.source(e).depends_on(axes.group) for e in (found.keys, found.values)):
            return found
    raise _decline("the heads of keys and values do not divide those of the queries")


def attention(tracer: Tracer, node: Node) -> Attention:
    """Reads `node`, for which `is_attention` holds, with the largest groups that share keys."""
    found = uneven_attention(tracer, node)
    if found.value != found.axes.d:
        raise _decline("keys and values differ in size")
    return found


def shared_mask(tracer: Tracer, found: Attention) -> Mask | None:
    """The mask at its source. The ops have one for all heads."""
    if found.mask is None:
        return None
    element = tracer.source(found.mask.element)
    if element.depends_on(found.axes.kv_head, found.axes.group):
        raise DeclinedError(Reason.MASK, "the attention mask differs between heads")
    return found.mask._replace(element=element)
