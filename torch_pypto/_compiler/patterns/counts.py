"""The running count of each sequence's real tokens, by which tokens are grouped."""

import sympy

from ..graph import nodes
from ..graph.elements import Element, Tracer
from ..graph.formulas import Formula, Formulas
from ..graph.indices import ZERO, Axis
from .attention import Axes
from .primitives import mismatch


class Counts:
    """`element` is over [batch, tokens + 1]: the count before a step, and after each of its tokens.

    Formulas are compared for a real token, which raises it by 1, and for padding, which leaves it.
    """

    def __init__(self, tracer: Tracer, is_padding: Element, axes: Axes) -> None:
        step = nodes.nearest(is_padding.node, lambda node: nodes.name(node) == "diff")
        shape = axes.batch.size, axes.token.size + 1
        if step is None or nodes.shape(step.all_input_nodes[0]) != shape:
            raise mismatch("padding is not told by a running count of tokens", is_padding)
        self.axes = [axes.batch, Axis("step", shape[1])]
        at = tuple(axis.at for axis in self.axes)
        self.element = tracer.source(Element(step.all_input_nodes[0], at))
        self.formulas = Formulas(tracer, self.element.node)
        self._start, self.before, self._after = (
            self.formulas.of(self.element.replace(self.axes[1], place))
            for place in (ZERO, axes.token.at, axes.token.at + 1)
        )

    def closed_before(self, rate: int) -> Formula:
        """The groups that were closed when the step began."""
        return sympy.floor(self._start / rate)

    def if_real(self, e: Element) -> Formula:
        return self.formulas.of(e).subs(self._after, self.before + 1)

    def if_padding(self, e: Element) -> Formula:
        return self.formulas.of(e).subs(self._after, self.before)
