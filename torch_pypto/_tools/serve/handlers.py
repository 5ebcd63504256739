"""transformers' two completion handlers, on requests that `schema` has checked."""

from collections.abc import AsyncIterator
from typing import Any

from openai.types import CompletionUsage
from starlette.responses import JSONResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.utils import (
    BaseHandler,
    ReasoningText,
    ToolCall,
    build_response_parser,
)

from ..replies.prefixes import Message, settled_tokens


async def _with_end_mark(events: AsyncIterator[str]) -> AsyncIterator[str]:
    """transformers leaves it out, and some clients wait for it."""
    async for event in events:
        yield event
    yield "data: [DONE]\n\n"


class _Checked(BaseHandler):
    """The client makes a job of the request and its tokens, and checks that it fits."""

    def _validate_request(self, body: dict[str, Any]) -> None:
        pass

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        pass

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> Any:
        return dict(body)

    def _streaming(self, *args: Any, **kwargs: Any) -> Any:
        response = super()._streaming(*args, **kwargs)  # type: ignore[misc]
        response.body_iterator = _with_end_mark(response.body_iterator)
        return response


class Completions(_Checked, CompletionHandler):
    pass


class Chats(_Checked, ChatCompletionHandler):
    def render_messages(self, engine: Any, messages: list[Message], body: dict[str, Any]) -> Any:
        if engine.processor.chat_template is None:
            raise ValueError("the model has no chat template: use /v1/completions")
        if body["tool_choice"] == "none":
            body.pop("tools", None)

        def encode(messages: list[Message]) -> list[int]:
            return BaseHandler.render_messages(self, engine, messages, body)["input_ids"]

        try:
            prompt = encode(messages)
        except Exception as error:  # a template is the model's own program
            raise ValueError(f"the model's chat template refuses the messages: {error}") from None
        settled = 0 if engine.served.is_batched else settled_tokens(prompt, messages, encode)
        return {"input_ids": prompt, "settled": settled}

    async def _non_streaming(
        self, request_id: str, engine: Any, inputs: Any, generation_kwargs: Any, tools: Any = None
    ) -> JSONResponse:
        """transformers' own parses the tokens anew, past a stop string too."""
        prompt = inputs["input_ids"]
        parser = build_response_parser(engine.processor, engine.model_config, prompt, tools=tools)
        pieces, count = await engine.whole(inputs, generation_kwargs, parser)
        content, reasoning = (
            "".join(piece for piece in pieces if type(piece) is kind)
            for kind in (str, ReasoningText)
        )
        calls = [
            {"id": f"{request_id}_tool_call_{n}", "type": "function", "function": vars(call)}
            for n, call in enumerate(piece for piece in pieces if type(piece) is ToolCall)
        ]
        usage = CompletionUsage(
            prompt_tokens=len(prompt), completion_tokens=count, total_tokens=len(prompt) + count
        )
        completion = self._build_completion(
            request_id,
            content,
            engine.model_id,
            self._get_finish_reason(generation_kwargs, count, bool(calls)),
            usage,
            calls or None,
            reasoning.strip() or None,
        )
        return JSONResponse(completion)
