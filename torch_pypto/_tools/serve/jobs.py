"""What the API's process and the model's tell each other."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .sampling import Sampling, Spread


@dataclass(frozen=True)
class Served:
    """`context` is the most tokens of a prompt and its reply. The last three are defaults."""

    name: str
    model_type: str
    vocab: int
    context: int
    is_batched: bool
    samples: bool
    spread: Spread
    repetition_penalty: float


@dataclass(frozen=True)
class Job:
    """`settled` counts the prompt's tokens that the conversation's next turn will start with."""

    prompt: list[int]
    settled: int
    max_new_tokens: int
    sampling: Sampling

    @classmethod
    def of(
        cls, request: Mapping[str, Any], prompt: list[int], settled: int, served: Served
    ) -> "Job":
        """Raises ValueError for whatever would fail in the model, and so fail a whole batch."""
        bias = {int(token): value for token, value in request["logit_bias"].items()}
        if not prompt:
            raise ValueError("the prompt is empty")
        if (room := served.context - len(prompt)) < 1:
            raise ValueError(
                f"the prompt is too long: it has {len(prompt):,} tokens, and the context holds "
                f"{served.context:,} of prompt and reply"
            )
        for field, tokens in (("the prompt", prompt), ("logit_bias", bias)):
            if (last := max(tokens, default=0)) >= served.vocab:
                raise ValueError(f"{field} has token {last}, and the model has {served.vocab:,}")
        given = {name: request[name] for name in Spread._fields if name in request}
        sampling = Sampling(
            served.spread._replace(**given) if given or served.samples else Spread(),
            request.get("seed", secrets.randbits(64)),
            len(prompt),
            request.get("repetition_penalty", served.repetition_penalty),
            request["frequency_penalty"],
            request["presence_penalty"],
            bias,
        )
        most = request.get("max_completion_tokens", request.get("max_tokens", room))
        return cls(prompt, settled, min(most, room), sampling)
