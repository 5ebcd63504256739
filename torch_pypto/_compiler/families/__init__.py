"""Composes what the patterns recognise into fused ops. Each family has a `match`."""

from ..._ops.families import modules_in
from ..passes.matching import Matcher
from . import parallel


def match(matcher: Matcher) -> None:
    """Each sees what those before it left, so a family comes before those that it builds on."""
    parallel.match(matcher)
    for family in reversed(modules_in(__name__).values()):
        family.match(matcher)
