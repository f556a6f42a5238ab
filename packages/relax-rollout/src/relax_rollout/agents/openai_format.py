"""OpenAI's chat completions, to and from the messages that chat templates read."""

import base64
import io
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt, field_validator

from relax_core import Message, Status
from relax_rollout.agents.content import as_message, decode_data_url, files_of, text_of
from relax_rollout.agents.conversation import Reply
from relax_rollout.chat.fallbacks import function_of

_Text = Annotated[str, Field(min_length=1)]
_Json = dict[str, Any]


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str

    @field_validator("url")
    @classmethod
    def _inline(cls, url: str) -> str:
        decode_data_url(url)
        return url


class _ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _Function(BaseModel):
    name: str
    arguments: str | _Json = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    function_call: None = None

    def for_template(self) -> Message:
        fields = self.model_dump()
        message = as_message(fields | {"content": fields["content"] or ""})
        return message if files_of([message]) else {**message, "content": text_of(message["content"])}


class _PlainText(BaseModel):
    type: Literal["text"]


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(BaseModel):
    """Fields that constrain decoding or ask for several replies are refused. Unknown ones go in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    model: str = "policy"
    tools: list[_Json] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: _Text | list[_Text] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    response_format: _PlainText | None = None
    functions: None = None
    """The deprecated form of `tools`. It is declared so that it is refused and not ignored."""


def to_openai(messages: Sequence[Message]) -> list[Message]:
    converted: list[Message] = []
    for message in map(dict, messages):
        if not isinstance(message["content"], str):
            message["content"] = [_inline_image(part) if "file" in part else part for part in message["content"]]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{**call, "function": _with_json(function_of(call))} for call in calls]
        converted.append(message)
    return converted


def completion(request: ChatRequest, reply: Reply, name: str) -> _Json:
    [message] = map(dict, to_openai([reply.message]))
    called = "tool_calls" in message
    if called and not message["content"]:
        message["content"] = None
    reason = "length" if reply.status is Status.TRUNCATED else "tool_calls" if called else "stop"
    return {
        "id": f"chatcmpl-{name}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": reply.input_length,
            "completion_tokens": reply.length,
            "total_tokens": reply.input_length + reply.length,
        },
    }


def events(request: ChatRequest, whole: _Json) -> Iterator[str]:
    """A completion as the server-sent events of a stream."""
    [choice] = whole["choices"]
    message = choice["message"]
    deltas = [
        {key: value for key, value in message.items() if key != "tool_calls"},
        *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", ()))),
        {},
    ]
    head = {**whole, "object": "chat.completion.chunk", "usage": None}
    for delta in deltas:
        choices = [{"index": 0, "delta": delta, "finish_reason": None if delta else choice["finish_reason"]}]
        yield f"data: {json.dumps(head | {'choices': choices})}\n\n"
    if request.stream_options and request.stream_options.include_usage:
        yield f"data: {json.dumps(head | {'choices': [], 'usage': whole['usage']})}\n\n"
    yield "data: [DONE]\n\n"


def _with_json(function: Mapping[str, Any]) -> _Json:
    arguments = function.get("arguments", {})
    return {**function, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}


def _inline_image(part: _Json) -> _Json:
    from PIL import Image

    with Image.open(io.BytesIO(part["file"])) as image:
        kind = image.get_format_mimetype()
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{base64.b64encode(part['file']).decode()}"}}
