"""What looks for fusions in a graph, in order. Each sees what those before it left."""

from . import dense_family
from .hyper import family as hyper_family

FAMILIES = (
    hyper_family.match_blocks,
    hyper_family.match_heads,
    dense_family.match_layers,
    dense_family.match_heads,
)
