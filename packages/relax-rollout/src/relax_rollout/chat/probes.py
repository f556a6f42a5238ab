"""Dummy conversations in which every text is a unique word, to search for in what a template renders.

What a template drops depends on a conversation's shape and not on its words, so one probe serves many rows.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from relax_core import Message
from relax_rollout.chat.fallbacks import Chat, calls_of, function_of

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class _CallShape(NamedTuple):
    wrapped: bool
    typed: bool
    id_length: int
    arguments_are_text: bool


class _MessageShape(NamedTuple):
    role: str
    content: bool | tuple[str, ...]
    """Whether a text is non-empty, or the types of a list's parts."""
    calls: tuple[_CallShape, ...]
    has_name: bool
    has_reasoning: bool
    answers: int | None
    """Which of the latest calls has the id that this message gives. -1 if none has, and None if it gives no id."""


class Shape(NamedTuple):
    messages: tuple[_MessageShape, ...]
    tools: frozenset[bool]
    """Whether some have OpenAI's wrapper, and whether some lack it."""

    @classmethod
    def of(cls, chat: Chat) -> "Shape":
        messages = []
        ids: list[object] = []
        for message in chat.messages:
            content, calls, answers = message["content"], calls_of(message), message.get("tool_call_id")
            ids = [call.get("id") for call in calls] or ids
            messages.append(
                _MessageShape(
                    message["role"],
                    bool(content.strip()) if isinstance(content, str) else tuple(part["type"] for part in content),
                    tuple(map(_call_shape, calls)),
                    "name" in message,
                    any(map(message.get, _REASONING_FIELDS)),
                    None if answers is None else ids.index(answers) if answers in ids else -1,
                )
            )
        return cls(tuple(messages), frozenset("function" in tool for tool in chat.tools))


class Probe:
    """A conversation of the given shape."""

    def __init__(self, shape: Shape) -> None:
        self._descriptions: dict[str, str] = {}
        self._arguments: list[str] = []
        self._calls: list[dict[str, Any]] = []
        messages = [self._message(number, message) for number, message in enumerate(shape.messages, start=1)]
        self.chat = Chat(messages, [self._tool(wrapped) for wrapped in sorted(shape.tools)])

    def lost_in(self, text: str) -> str | None:
        """The first thing that a rendering lacks or garbles."""
        for word, description in self._descriptions.items():
            if word not in text or f"'text': '{word}'" in text:
                return description
        # Arguments that were encoded twice have escaped quotes, and those never encoded have Python's.
        garbled = (word for word in self._arguments if f'\\"{word}' in text or f"': '{word}'" in text)
        return next(map(self._descriptions.get, garbled), None)

    def _word(self, description: str) -> str:
        self._descriptions[word := f"probe{len(self._descriptions)}word"] = description
        return word

    def _message(self, number: int, shape: _MessageShape) -> Message:
        name = f"message {number} ({shape.role})"
        message: dict[str, Any] = {"role": shape.role, "content": ""}
        if isinstance(shape.content, tuple):
            message["content"] = [
                {"type": kind, "text": self._word(name)} if kind == "text" else {"type": kind}
                for kind in shape.content
            ]
        elif shape.content:
            message["content"] = self._word(name)
        if shape.calls:
            message["tool_calls"] = self._calls = [self._call(f"a tool call of {name}", call) for call in shape.calls]
        if shape.has_reasoning:  # This may be dropped, as models are trained without the reasoning of earlier turns.
            message["reasoning_content"] = "A thought."
        if shape.has_name:
            message["name"] = "probe_name"
        if shape.answers is not None:
            message["tool_call_id"] = self._calls[shape.answers].get("id", "") if shape.answers >= 0 else "unmatched"
        return message

    def _call(self, description: str, shape: _CallShape) -> dict[str, Any]:
        name, value = self._word(description), self._word(f"the arguments of {description}")
        function = {"name": name, "arguments": value if shape.arguments_are_text else {"argument": value}}
        self._arguments += [] if shape.arguments_are_text else [value]
        call: dict[str, Any] = {"function": function} if shape.wrapped else function
        if shape.typed:
            call["type"] = "function"
        if shape.id_length:
            call["id"] = str(len(self._descriptions)).zfill(shape.id_length)
        return call

    def _tool(self, wrapped: bool) -> Mapping[str, Any]:
        # Only the name is looked for: how much of a schema to show is the template's choice.
        parameters = {"type": "object", "properties": {"argument": {"type": "string", "description": "A word."}}}
        function = {"name": self._word("the tools"), "description": "A probe.", "parameters": parameters}
        return {"type": "function", "function": function} if wrapped else function


def _call_shape(call: Mapping[str, Any]) -> _CallShape:
    arguments_are_text = isinstance(function_of(call).get("arguments"), str)
    return _CallShape("function" in call, "type" in call, len(str(call.get("id") or "")), arguments_are_text)
