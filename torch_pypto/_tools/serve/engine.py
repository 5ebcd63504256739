"""The model's process: chooses how jobs run, and hands each to that runner."""

import queue
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from transformers import GenerationConfig

from .. import ranks
from ..explain import FusedLayers, observe
from . import batched
from .batched import Batched
from .jobs import Served
from .sampling import Spread
from .single import Single


def _fused_alone(model: Any) -> FusedLayers:
    ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)

    def step() -> None:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)

    step()  # `observe` would keep a warning or an error from the user
    return FusedLayers.of(observe(step), model)


class Engine:
    """`why_single` says why requests are not batched. It takes over the patched `model`."""

    def __init__(
        self,
        model: Any,
        name: str,
        positions: int,
        most_requests: int,
        cache_tokens: int | None,
        results: Any,
    ) -> None:
        own, attention = model.generation_config, model.config._attn_implementation
        # `sampling` chooses the tokens, with the model's own settings as defaults.
        model.generation_config = GenerationConfig(
            do_sample=False, eos_token_id=own.eos_token_id, pad_token_id=own.pad_token_id or 0
        )
        self.fused, self.why_single = _fused_alone(model), None
        if most_requests == 1:
            self.why_single = "--max-batch is 1"
        elif (tried := batched.trial(model)) is None:
            self.why_single = f"transformers cannot batch {model.config.model_type}"
        elif tried[0].layers_fused < self.fused.layers_fused:
            self.why_single = "its layers would not fuse in transformers' batches"
        elif cache_tokens is None:
            fitting = batched.default_tokens(model, tried[1], positions, most_requests)
            cache_tokens = ranks.from_first(lambda: fitting)

        def send(*message: Any) -> None:
            if ranks.is_first():
                results.put(message)

        self.runner: Batched | Single
        if self.why_single is None and cache_tokens is not None:
            is_all_fused = self.fused.layers_fused == self.fused.layers
            self.runner = Batched(model, send, cache_tokens, most_requests, is_all_fused)
        else:
            if model.config._attn_implementation != attention:  # as the trial left it
                model.set_attn_implementation(attention)
            self.runner = Single(model, send)
        self.served = Served(
            name,
            model.config.model_type,
            model.config.get_text_config().vocab_size,
            min(positions, cache_tokens or positions),
            self.why_single is None,
            bool(own.do_sample),
            Spread(
                1.0 if own.temperature is None else own.temperature,
                own.top_k or 0,
                1.0 if own.top_p is None else own.top_p,
                own.min_p or 0.0,
            ),
            own.repetition_penalty or 1.0,
        )

    def lead(self, requests: Any, goes_on: Callable[[], bool]) -> None:
        while goes_on():
            self._check_runner()
            with suppress(queue.Empty):
                method, *arguments = requests.get(timeout=0.1)
                getattr(self.runner, method)(*arguments)  # `start` or `cancel`

    def follow(self) -> None:
        """What another rank does, until the first stops."""
        if isinstance(self.runner, Single):
            self.runner.follow()
        else:
            self.runner.thread.join()
        self._check_runner()

    def _check_runner(self) -> None:
        if (failure := self.runner.failure) is not None:
            raise RuntimeError(f"a batch failed, which ends the server: {failure}")
