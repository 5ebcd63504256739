"""Recognises where the convolution's state and the recurrent state are read and written."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.fx import Node

from ...._runtime.errors import DeclinedError, Reason
from ...graph import nodes
from ...graph.elements import Element, Tracer
from ...graph.indices import Index, Size
from ...patterns.cache import CacheWrite
from ...patterns.choices import is_filled
from .convolution import Convolved
from .rule import Axes, Rule


class States(NamedTuple):
    """`writes` are the convolution's and the rule's, or none. They `resume` from their targets."""

    writes: list[CacheWrite]
    resume: bool


def _decline(detail: str, node: Node) -> DeclinedError:
    return DeclinedError(Reason.CACHE, detail, nodes.source_line(node))


def _write(
    span: Sequence[Node], shape: tuple[Size, ...], is_state: Callable[[Node], bool]
) -> CacheWrite | None:
    """The copy of what `is_state` to a tensor of that shape."""
    for i, node in enumerate(span):
        if nodes.name(node) != "copy_" or nodes.shape(node) != shape:
            continue
        target, new, _ = nodes.arguments(node).values()
        if nodes.is_tensor(new) and nodes.shape(new) == shape and is_state(new):
            # Its elements would be taken for the old state's.
            for later in span[i + 1 :]:
                is_read = nodes.storage(target) in map(nodes.storage, later.all_input_nodes)
                if is_read and not nodes.is_alias(later):
                    raise _decline("a state is used again after it is written", later)
            return CacheWrite(Element(new, ()), node, target)
    return None


def states(
    tracer: Tracer, span: Sequence[Node], axes: Axes, parts: Sequence[Convolved], rule: Rule
) -> States:
    """`parts` are the queries, keys and values, and `span` the nodes that may write a state."""
    channels, _, taps = nodes.shape(parts[0].kernel)
    places = [(axes.batch.at, channel, parts[0].tap.at) for channel in axes.channels]
    place = axes.batch.at, axes.head, axes.key_dim.at, axes.value_dim.at

    def holds(node: Node | None, at: tuple[Index, ...], e: Element | None) -> bool:
        return bool(node and e and tracer.source(Element(node, at)) == tracer.source(e))

    window = _write(
        span,
        (axes.batch.size, channels, taps),
        lambda new: all(holds(new, at, x.tail) for at, x in zip(places, parts, strict=True)),
    )
    recurrent = _write(
        span,
        (axes.batch.size, axes.heads, axes.key_dim.size, axes.value_dim.size),
        lambda new: rule.last.match(tracer, Element(new, place), rule.bound) is not None,
    )
    is_new = parts[0].state is None and is_filled(tracer, rule.first, 0)
    if is_new and not window and not recurrent:
        return States([], resume=False)
    if not window or not recurrent:
        raise _decline("the two states are not both copied to a cache", span[-1])
    resume = holds(recurrent.target, place, rule.first) and all(
        holds(window.target, at, x.state) for at, x in zip(places, parts, strict=True)
    )
    if not is_new and not resume:
        raise _decline("the states are not read from where they are written", rule.first.node)
    return States([window, recurrent], resume)
