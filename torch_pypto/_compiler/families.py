"""What looks for fusions in a graph, in order. Each sees what those before it left."""

from . import dense_family

FAMILIES = (
    dense_family.match_layers,
    dense_family.match_heads,
)
