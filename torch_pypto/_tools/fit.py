"""What a model takes of each card, from its config and the code that would allocate it."""

from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch

from .._hf.architecture import decoder_of
from .._hf.cache import rings
from .._hf.cache.layout import Layout
from .._hf.cache.pool import PAGE_SIZE, PagePool
from .._hf.patch import patch
from .._hf.quantization.mock_up import local
from .._hf.quantization.modules import QuantizedModule

_MOST_RANKS = 256
_SLOTS = 2  # of a sequence that is being decoded: a step reads one and writes another
_LOGITS = 3  # copies of a step's, as they are sampled
# An allowance for the kernels' own memory, in bytes for each element of hidden x hidden.
_KERNELS = 16


class Load(NamedTuple):
    """`chunk` is how many tokens of each sequence are prefilled in a step."""

    batch: int
    context: int
    chunk: int


class Bytes(NamedTuple):
    weight: int
    cache: int
    state: int
    workspace: int


@dataclass(frozen=True)
class Footprint:
    """Of one rank. Activations are in bytes for a token, and `logits` for a sequence."""

    weights: int
    formats: list[str]
    layout: Layout
    activations: int
    logits: int
    kernels: int

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        decoder = decoder_of(patch(model, "reference"))
        plan = decoder.forward.current(None, dtype := decoder.forward.like().dtype)
        if plan.obstacle is not None:
            raise ValueError(f"the cache is known only of a model that fuses: {plan.obstacle}")
        layers = [member.layer for member in plan.members]
        results = [[each.nbytes for each in layer.results()] for layer in layers]
        formats = {
            getattr(module, f"{name}_format")
            for module in model.modules()
            for name in (module.WEIGHTS if isinstance(module, QuantizedModule) else ())
        }
        vocabulary, hidden = decoder.embed_tokens.weight.shape
        return cls(
            sum(local(each).nbytes for each in chain(model.parameters(), model.buffers())),
            sorted(formats) or [str(dtype).removeprefix("torch.")],
            tuple(replace(layer.layout, device=torch.device("meta")) for layer in layers),
            # The embeddings and a layer's input are held beside its results.
            max(sum(sizes) + 2 * sizes[-1] for sizes in results),
            _LOGITS * vocabulary * torch.float32.itemsize,
            _KERNELS * hidden**2,
        )

    @staticmethod
    def pages(load: Load) -> int:
        return load.batch * -(-load.context // PAGE_SIZE)

    def under(self, load: Load) -> Bytes:
        """With a PagedCache whose `max_pages` is `pages(load)`."""
        pool, tokens = PagePool(PAGE_SIZE, None), min(load.chunk, load.context)
        pool.open(self.layout)
        pool.size, pool.slots = self.pages(load), _SLOTS * load.batch
        cache = state = widened = 0
        for index, layer in enumerate(self.layout):
            held = sum(each.nbytes for each in pool.pages(index))
            cache, state = (cache, state + held) if layer.states else (cache + held, state)
            if layer.rings:
                row = load.batch * sum(spec.width for spec in layer.rings) * layer.dtype.itemsize
                cache += row * rings.capacity(layer.rings[0].history)
                widened = max(widened, row * rings.capacity(layer.rings[0].history, tokens))
        step = load.batch * (tokens * self.activations + self.logits)
        return Bytes(self.weights, cache, state, step + widened + self.kernels)

    def longest_context(self, load: Load, memory: int, limit: int) -> int:
        def total(context: int) -> int:
            return sum(self.under(load._replace(context=context)))

        return bisect_right(range(1, limit + 1), memory, key=total)


def fewest_ranks(footprint: Callable[[int], Footprint], load: Load, memory: int) -> int | None:
    """`footprint` is given a number of ranks, and raises if the model does not split so."""
    for ranks in range(max(footprint(1).weights // memory, 1), _MOST_RANKS + 1):
        with suppress(ValueError):
            if sum(footprint(ranks).under(load)) <= memory:
                return ranks
    return None
