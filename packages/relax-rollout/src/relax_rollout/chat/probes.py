"""Dummy conversations in which every text is a unique word, to search for in what a template renders.

What a template drops depends on a conversation's shape and not on its words, so one probe serves many rows.
"""

from collections.abc import Mapping
from typing import Any

from relax_core import Message
from relax_rollout.chat.fallbacks import Chat, calls_of, function_of

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Probe:
    """`chat` has the shape of the `original` conversation: its roles, parts, calls and optional fields."""

    def __init__(self, original: Chat) -> None:
        self._descriptions: dict[str, str] = {}
        self._arguments: list[str] = []
        self._latest_ids: list[tuple[object, str]] = []
        """For each call of the latest message that has any, its original id and its id in the probe."""
        messages = [self._message(number, message) for number, message in enumerate(original.messages, start=1)]
        wrappings = sorted({"function" in tool for tool in original.tools})
        self.chat = Chat(messages, list(map(self._tool, wrappings)))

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

    def _message(self, number: int, original: Message) -> Message:
        name, content = f"message {number} ({original['role']})", original["content"]
        if isinstance(content, str):
            content = self._word(name) if content.strip() else ""
        else:
            kinds = [part["type"] for part in content]
            content = [
                {"type": kind, "text": self._word(name)} if kind == "text" else {"type": kind} for kind in kinds
            ]
        message = {"role": original["role"], "content": content}
        if calls := calls_of(original):
            self._latest_ids = []
            message["tool_calls"] = [self._call(f"a tool call of {name}", call) for call in calls]
        # Reasoning is not searched for, as models are trained without that of earlier turns.
        if any(map(original.get, REASONING_FIELDS)):
            message["reasoning_content"] = "A thought."
        if "name" in original:
            message["name"] = "probe_name"
        if (answered := original.get("tool_call_id")) is not None:
            message["tool_call_id"] = next((new for old, new in self._latest_ids if old == answered), "unmatched")
        return message

    def _call(self, description: str, original: Mapping[str, Any]) -> dict[str, Any]:
        name, value = self._word(description), self._word(f"the arguments of {description}")
        is_text = isinstance(function_of(original).get("arguments"), str)
        function = {"name": name, "arguments": value if is_text else {"argument": value}}
        self._arguments += [] if is_text else [value]
        call: dict[str, Any] = {"function": function} if "function" in original else function
        if "type" in original:
            call["type"] = "function"
        if original.get("id"):
            call["id"] = str(len(self._descriptions)).zfill(len(str(original["id"])))
        self._latest_ids.append((original.get("id"), call.get("id", "")))
        return call

    def _tool(self, wrapped: bool) -> Mapping[str, Any]:
        # Only the name is searched for: how much of a schema to show is the template's choice.
        parameters = {"type": "object", "properties": {"argument": {"type": "string", "description": "A word."}}}
        function = {"name": self._word("the tools"), "description": "A probe.", "parameters": parameters}
        return {"type": "function", "function": function} if wrapped else function
