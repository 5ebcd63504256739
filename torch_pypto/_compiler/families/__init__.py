"""What looks for fusions in a graph, in order. Each sees what those before it left."""

from . import deepseek_v4 as hyper_family
from . import gqa, parallel
from . import mla as latent_family

FAMILIES = (
    hyper_family.match_blocks,
    hyper_family.match_heads,
    parallel.match_blocks,
    latent_family.match_attention,
    gqa.match_layers,
    gqa.match_heads,
)
