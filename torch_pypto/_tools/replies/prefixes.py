"""Keeping a cache from one prompt to the next.

A chat template may rewrite the turn before, and a window or a recurrent state cannot be cropped
back to where it began. So a copy of the cache is kept from the last token that will not change.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from jinja2 import TemplateError
from transformers import Cache

from ..._hf import compat

Message = dict[str, Any]
_GREEDY = {"do_sample": False, "num_beams": 1}
_LATER_TURNS = [{"role": "assistant", "content": "."}, {"role": "user", "content": "."}]


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    differing = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def settled_tokens(
    prompt: list[int], messages: list[Message], encode: Callable[[list[Message]], list[int]]
) -> int:
    """How many tokens of `prompt`, which is `encode(messages)`, the next turn's will start with."""
    try:
        return _common(prompt, encode([*messages, *_LATER_TURNS]))
    except (TemplateError, ValueError):  # it wants another order of roles
        return 0


class _Kept(NamedTuple):
    tokens: list[int]
    cache: Any


class Prefixes:
    """`reused` counts the tokens of the latest prompt that were in the cache already."""

    def __init__(self, model: Any) -> None:
        self._model, self.reused = model, 0
        self._kept: list[_Kept] = []

    def generate(self, prompt: list[int], settled: int, **arguments: Any) -> list[int]:
        """The new tokens of `model.generate`. `settled` is as `settled_tokens` counts."""
        settled = min(settled, len(prompt) - 1)
        start = self._longest_start(prompt[:-1])
        self.reused = len(start.tokens)
        earlier = [x for x in self._kept if x.tokens == prompt[: min(len(x.tokens), settled)]]
        self._kept = earlier[-1:]
        if self.reused < settled:
            _, start = self._run(prompt[:settled], start.cache, max_new_tokens=1, **_GREEDY)
            self._kept = [_Kept(start.tokens, copy.deepcopy(start.cache))]
        new, end = self._run(prompt, start.cache, **arguments)
        self._kept.append(end)
        return new

    def _longest_start(self, tokens: list[int]) -> _Kept:
        """A cache of as many of the first tokens as can be had, which is the caller's to write."""
        shared = [(_common(kept.tokens, tokens), kept) for kept in self._kept]
        for count, kept in sorted(shared, key=lambda pair: -pair[0]):
            excess = len(kept.tokens) - count
            if count and (not excess or getattr(kept.cache, "is_croppable", True)):
                cache = copy.deepcopy(kept.cache)
                with suppress(ValueError, RuntimeError):  # it does not reach that far back
                    if excess:
                        cache.crop(-excess)
                    return _Kept(tokens[:count], cache)
        return _Kept([], None)

    def _run(self, prompt: list[int], cache: Any, **arguments: Any) -> tuple[list[int], _Kept]:
        ids = torch.tensor([prompt], device=self._model.device)
        out = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            use_cache=True,
            cache_implementation=None,
            **({} if cache is None else {compat.CACHE: cache}),
            **arguments,
        )
        tokens, cache = out.sequences[0].tolist(), compat.given_cache(out)
        held = _Kept(tokens[:-1], cache) if isinstance(cache, Cache) else _Kept([], None)
        return tokens[len(prompt) :], held
