"""Products with weights that have a scale for each group of codes.

The A2's cube cores take none of these formats. For many tokens, the vector cores expand a slab of
outputs, and the cube cores multiply by that. For one token, reading the slab would take as long as
reading a float weight, so the vector cores do the whole product.
"""

from collections.abc import Sequence

from pypto import Tensor

from .. import tiles
from . import many_tokens, one_token
from .codes import Codes


def products(x: Tensor, weights: Sequence[Codes]) -> list[Tensor]:
    """x: [rows, in], in the model's dtype -> fp32 [rows, out] for each weight.

    They run side by side between two barriers. An outer loop's turns would otherwise share the
    results' memory, and each task would have an edge from all of the input. The vector tile is left
    as it was.
    """
    with tiles.kept():
        return (one_token if x.shape[0] == 1 else many_tokens).products(x, weights)
