"""The model as transformers' handlers see it, from the API's process."""

import asyncio
from types import SimpleNamespace
from typing import Any

from starlette.exceptions import HTTPException
from transformers.cli.serving.model_manager import EngineClient
from transformers.cli.serving.utils import (
    Detokenizer,
    Modality,
    ReasoningText,
    _StreamError,
    build_response_parser,
    response_events_to_chunks,
)

from ..replies.stops import Stops
from .jobs import Job, Served


class _Pieces(asyncio.Queue[Any]):
    """A reply's text, reasoning and tool calls. Stop strings apply to the text."""

    def __init__(self, stops: Stops) -> None:
        super().__init__()
        self.stops, self._follows_reasoning = stops, False

    def put_nowait(self, item: Any) -> None:
        if self._follows_reasoning and type(item) is str and not (item := item.lstrip()):
            return
        self._follows_reasoning = type(item) is ReasoningText
        if text := self.stops.feed(item) if type(item) is str else self.stops.flush():
            super().put_nowait(text)
        if type(item) is not str and (item is None or not self.stops.found):
            super().put_nowait(item)


class _Reply(Detokenizer):
    def __init__(self, tokenizer: Any, request: dict[str, Any], parser: Any) -> None:
        self.request, self.pieces = request, _Pieces(Stops(request["stop"]))
        self.error: Exception | None = None
        super().__init__(tokenizer.backend_tokenizer, self.pieces, parser)

    def put_token(self, token_id: int) -> None:
        if self.pieces.stops.found:
            return
        super().put_token(token_id)
        if self.pieces.stops.found:
            del self.request["max_new_tokens"]  # it was not cut short, even at its last token
            self.pieces.put_nowait(None)
            self.cancel()


def _parser_suits(tokenizer: Any, config: Any) -> bool:
    """transformers picks a parser by the model's type. If the chat template is not that type's
    usual one, as in DeepSeek's distilled Qwens, it takes the prompt for the start of the reply."""
    try:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hello"}], add_generation_prompt=True
        )["input_ids"]
    except Exception:  # there is no template, or one that wants more
        return False
    parser = build_response_parser(tokenizer, config, prompt)
    pieces = response_events_to_chunks(parser.initial_events) if parser else []
    return not "".join(map(str, pieces)).strip()


class Client(EngineClient):
    """It also stands for transformers' manager of models, and so can load no other."""

    modality, use_cb = Modality.LLM, True  # which asks for text, and for tokens in lists

    def __init__(self, served: Served, tokenizer: Any, requests: Any, results: Any) -> None:
        config = SimpleNamespace(model_type=served.model_type)
        if not _parser_suits(tokenizer, config):
            config.model_type = None
        loader: Any = SimpleNamespace(
            load_config=lambda _: (config, None), load_processor=lambda _: tokenizer
        )
        super().__init__(served.name, loader, connection=(requests, results, 0))
        self.served = served

    def get_engine(self, model: str | None) -> "Client":
        if model not in (None, self.model_id):
            detail = f"the model {model!r:.200} is not served here: ask for {self.model_id!r}"
            raise HTTPException(404, detail)
        return self

    def list_models(self) -> list[dict[str, Any]]:
        about = {"id": self.model_id, "object": "model", "created": 0, "owned_by": "torch-pypto"}
        return [about | {"max_model_len": self.served.context}]

    def shutdown(self, reason: str = "the server is stopping") -> None:
        self._shutdown_requested.set()
        self._loop = None  # late tokens have nowhere to go
        for future, _ in self.pending_requests.values():
            if not future.done():
                future.set_result(HTTPException(503, reason))

    def generate_streaming(
        self, inputs: Any, generation_kwargs: Any, response_parser: Any = None
    ) -> tuple[_Pieces, _Reply]:
        """`generation_kwargs` is the request, in which the handler then looks for the limit."""
        job = Job.of(generation_kwargs, inputs["input_ids"], inputs.get("settled", 0), self.served)
        generation_kwargs["max_new_tokens"] = job.max_new_tokens
        reply = _Reply(self.processor, generation_kwargs, response_parser)

        async def run() -> None:
            try:
                await self._send_request("start", (job,), reply)
                reply.end()
            except Exception as error:
                reply.error = error
                reply.pieces.put_nowait(_StreamError(str(error)))

        reply.task = asyncio.create_task(run())
        return reply.pieces, reply

    async def whole(self, inputs: Any, request: Any, parser: Any = None) -> tuple[list[Any], int]:
        """The pieces that a stream would have, and how many tokens they took."""
        pieces, reply = self.generate_streaming(inputs, request, parser)
        found = []
        try:
            while (piece := await pieces.get()) is not None:
                if reply.error is not None:
                    raise reply.error
                found.append(piece)
        finally:
            reply.cancel()
        return found, reply.total_tokens

    async def generate_non_streaming(
        self, inputs: Any, generation_kwargs: Any
    ) -> tuple[str, int, list[int]]:
        pieces, count = await self.whole(inputs, generation_kwargs)
        return "".join(pieces), len(inputs["input_ids"]), [0] * count  # which are only counted
