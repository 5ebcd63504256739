"""Finds latent attention, with its prolog and its indexer where those fuse too."""

from torch.fx import Node

from ...graph.elements import Tracer
from ...passes.matching import Matcher, is_fusable
from ...passes.region import Fusion
from ...patterns.attention import is_attention, shared_mask
from . import fusions
from .expansion import Expansion, expansion
from .indexer import indexer
from .prolog import prolog
from .selection import chosen, selection


def latent_front(tracer: Tracer, found: Expansion) -> Fusion:
    axes, mask = found.attention.axes, shared_mask(tracer, found.attention)
    before, positions = prolog(tracer, found), chosen(tracer, mask, axes)
    seen = indexer(tracer, selection(tracer, positions, axes), axes, before) if positions else mask
    return fusions.mla_front(found, before, seen)


def _front_or_attention(matcher: Matcher, node: Node) -> None:
    tracer = matcher.tracer(node)
    if (found := expansion(tracer, node)) is None:
        return None
    with matcher.attempt(node):
        return matcher.take(latent_front(tracer, found))
    caches = map(tracer.source, (found.latents, found.rope_keys))
    matcher.take(fusions.latent_attention(found, *caches, shared_mask(tracer, found.attention)))


def match(matcher: Matcher) -> None:
    for node in matcher.free(lambda node: is_attention(node) and is_fusable(node)):
        with matcher.attempt(node):
            _front_or_attention(matcher, node)
