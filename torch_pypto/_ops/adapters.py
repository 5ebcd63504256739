"""All of a call's LoRA adapters in two arguments, since PyTorch allows a schema only 64.

`adapted` has a projection's name and a scale for each adapter, as in "q=2 v=0.5". `adapters` has
their matrices in that order, each `a` before its `b`.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .weights import Adapter

ADAPTERS = "adapters adapted"
# Stacks of matrices, and weights of which an op reads parts. PEFT's LoRA layer wraps neither.
NEVER_ADAPTED = ("experts_in", "experts_out", "o_down", "mix")


def pack(adapters: Mapping[str, Adapter[Any]]) -> dict[str, Any]:
    return {
        "adapters": [matrix for each in adapters.values() for matrix in (each.a, each.b)],
        "adapted": " ".join(f"{name}={float(each.scale)}" for name, each in adapters.items()),
    }


def _scale(word: str) -> float:
    try:
        if math.isfinite(scale := float(word.partition("=")[2])):
            return scale
    except ValueError:
        pass
    raise ValueError(f"adapted must give each projection a finite scale, as in q=2, and has {word}")


def unpack(
    matrices: Sequence[Any], adapted: str, adaptable: Collection[str]
) -> dict[str, Adapter[Any]]:
    words, found = adapted.split(), dict[str, Adapter[Any]]()
    if len(matrices) != 2 * len(words):
        raise ValueError(
            f"adapters must have two matrices for each of the {len(words)} projections in adapted, "
            f"and has {len(matrices)}"
        )
    for word, a, b in zip(words, matrices[::2], matrices[1::2], strict=True):
        if (name := word.partition("=")[0]) not in adaptable or name in found:
            raise ValueError(f"adapted may name {', '.join(adaptable)} once each, and has {name}")
        found[name] = Adapter(a, b, _scale(word))
    return found
