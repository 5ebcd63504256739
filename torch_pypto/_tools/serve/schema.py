"""All that a request may hold. Whatever is not declared here is refused.

No field names a URL, a file, a template or an argument of `generate`.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Clients send null for what they leave unset, also in a message that they hand back."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


def _listed(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _only_item(given: Any) -> Any:
    return given[0] if isinstance(given, list) and len(given) == 1 else given


def _joined_parts(given: Any) -> Any:
    if not isinstance(given, list):
        return given
    for part in given:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'only {{"type": "text", "text": ...}} is served, not {kind!r:.40}')
    return "\n".join(part["text"] for part in given)


def _json_object(text: str) -> str:
    try:
        if isinstance(json.loads(text), dict):
            return text
    except (ValueError, RecursionError):
        pass
    raise ValueError("it is not the JSON of an object")


class _Call(_Closed):
    name: str
    arguments: Annotated[str, AfterValidator(_json_object)]


class _ToolCall(_Closed):
    id: str = ""
    index: int = 0
    type: Literal["function"] = "function"
    function: _Call


class _Message(_Closed):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        AfterValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[str, BeforeValidator(_joined_parts)] = ""
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    # No template is given these.
    name: str | None = None
    reasoning_content: str | None = None
    annotations: Annotated[list[None], Field(max_length=0)] | None = None


class _Function(_Closed):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # only ever written into the prompt
    strict: Literal[False] | None = None


class _Tool(_Closed):
    type: Literal["function"]
    function: _Function


class _StreamOptions(_Closed):
    include_usage: bool = False


class _Switches(_Closed):
    enable_thinking: bool | None = None
    thinking: bool | None = None


class _Format(_Closed):
    type: Literal["text"]


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Request(_Closed):
    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    max_tokens: _Count | None = None
    stop: Annotated[list[_Stop], Field(max_length=16), BeforeValidator(_listed)] = []
    seed: int | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: _Share | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    logit_bias: Annotated[
        dict[_Token, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)
    ] = {}
    # Clients send these unasked. Only the value that changes nothing is taken.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    user: str | None = None


class Completion(Request):
    prompt: Annotated[str, BeforeValidator(_only_item)]
    max_tokens: _Count = 16
    best_of: Literal[1] = 1
    echo: Literal[False] = False


class Chat(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: _Switches | None = None
    parallel_tool_calls: Literal[True] = True
    response_format: _Format | None = None
    store: Literal[False] = False


def checked(kind: type[Request], body: bytes) -> bytes:
    """The request as `kind` has read it, so that no other parser sees the client's own bytes."""
    try:
        return kind.model_validate_json(body).model_dump_json(exclude_none=True).encode()
    except ValidationError as invalid:
        error = invalid.errors()[0]
    place = ".".join(map(str, error["loc"]))[:200] or "the body"
    if error["type"] == "json_invalid":
        raise ValueError(f"the body is not valid JSON: {error['ctx']['error']}")
    if error["type"] == "extra_forbidden":
        raise ValueError(f"{place} is not a field that this server takes: leave it out")
    raise ValueError(f"{place}: {error['msg'].removeprefix('Value error, ')}")
