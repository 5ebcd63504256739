"""What looks for fusions in a graph, in order. Each sees what those before it left."""

from . import dense_family, split_family
from .hyper import family as hyper_family
from .latent import family as latent_family

FAMILIES = (
    hyper_family.match_blocks,
    hyper_family.match_heads,
    split_family.match_blocks,
    latent_family.match_attention,
    dense_family.match_layers,
    dense_family.match_heads,
)
