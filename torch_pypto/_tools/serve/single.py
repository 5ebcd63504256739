"""Running jobs one at a time with `generate`, each on what the one before has cached."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.utils import GenerateRunner

from .. import ranks
from ..replies.prefixes import Prefixes
from .jobs import Job
from .sampling import Row, choose


class Single(GenerateRunner):
    """The first rank tells the others each job, and after each token whether to go on."""

    def __init__(self, model: Any, send: Callable[..., None]) -> None:
        super().__init__(model, None, send)
        self.prefixes, self.failure = Prefixes(model), None
        self._is_stopping, self._stopped = False, threading.Event()

    def start(self, request_id: int, job: Job, stream: bool) -> None:
        self.submit(request_id, self._lead, (request_id, job), stream=True)

    def _lead(self, _: Any, __: Any, request_id: int, job: Job, streamer: Any) -> None:
        def goes_on(token: int) -> bool:
            self.send_results([request_id], [token], [])
            return not self._is_stopping and request_id not in self.cancelled_request_ids

        if not self._is_stopping:
            self._generate(ranks.from_first(lambda: job), goes_on)

    def follow(self) -> None:
        """What another rank does, until the first stops."""
        while (job := ranks.from_first(lambda: None)) is not None:
            self._generate(job, bool)

    def _generate(self, job: Job, goes_on: Callable[[int], bool]) -> None:
        tokens, device = list(job.prompt), self.model.device
        if device.type != "cpu":  # each thread has its own current device
            torch.accelerator.set_device_index(device)

        def is_done(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            tokens.append(int(ids[0, -1]))
            return torch.tensor([not ranks.from_first(lambda: goes_on(tokens[-1]))], device=device)

        self.prefixes.generate(
            job.prompt,
            job.settled,
            max_new_tokens=job.max_new_tokens,
            logits_processor=[lambda _, scores: choose(scores, [Row(job.sampling, tokens)])],
            stopping_criteria=[is_done],
        )

    def stop(self) -> None:
        """After the step in hand, on every rank."""

        def dismiss(*_: Any) -> None:
            ranks.from_first(lambda: None)
            self._stopped.set()

        self._is_stopping = True
        self.submit(-1, dismiss, (), stream=False)

    def has_stopped(self, seconds: float) -> bool:
        return self._stopped.wait(seconds)
