"""Render messages and tools through the model's chat template, and make sure that it drops none of them."""

import copy
import datetime
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from relax_core import InputError, Message
from relax_rollout.chat.fallbacks import (
    FALLBACKS,
    Chat,
    Fallback,
    calls_of,
    fill_in_fields,
    function_of,
    one_call_per_turn,
    text_before_calls,
    text_before_results,
    to_json,
)
from relax_rollout.chat.probes import Probe
from relax_rollout.chat.template import ChatTemplate, Tokenizer, Tools
from relax_rollout.chat.turns import EndOfTurn, end_of_turn

logger = logging.getLogger(__name__)

_CACHED_SHAPES = 10_000
_CALL = {"id": "probe0000", "type": "function", "function": {"name": "probe", "arguments": {}}}


class ChatRenderer:
    """Content is text, or a list of parts as `as_parts` makes them. A marker in a text is only text.

    A conversation that the template renders in full is passed to it unchanged. Any other gets the fewest fallbacks
    that make it complete. `arguments` go to the template, and `date` is its current date.
    """

    def __init__(
        self, tokenizer: Tokenizer, arguments: Mapping[str, Any] | None = None, date: datetime.date | None = None
    ) -> None:
        self.template = ChatTemplate(tokenizer, arguments, date)
        self.continues = bool(self.template.arguments.get("continue_final_message"))
        self.has_template = bool(self.template.source)
        self.adaptations: set[str] = set()
        """How the conversations so far had to be changed for this template."""
        self._fallbacks: dict[str, list[Fallback]] = {}
        self._logs = True

    def __call__(
        self, messages: Sequence[Message], tools: Tools = (), *, add_generation_prompt: bool | None = None
    ) -> str:
        """`add_generation_prompt` follows the arguments unless it is given. Raises `InputError`."""
        chat, fallbacks = self._adapted(messages, tools)
        try:
            return self._render(chat, fallbacks, add_generation_prompt)
        except InputError:
            if not chat.tools or fill_in_fields in fallbacks:
                raise
        # The template may need a field that a tool's schema lacks, which the probe cannot detect.
        return self._render(chat, [fill_in_fields, *fallbacks], add_generation_prompt)

    def as_turns(self, messages: Sequence[Message], tools: Tools = ()) -> list[Message]:
        """The conversation with each assistant message as one turn that a model could write under this template."""
        messages = list(map(self._normalized, messages))
        _, fallbacks = self._adapted(messages, tools)
        has_both = any(calls_of(message) and message["content"] for message in messages)
        if has_both and (text_before_calls in fallbacks or self._shows_text_after_results):
            # As a turn of its own, the text would teach the model to stop before it calls.
            self.note("the text beside a tool call is left out of SFT and DPO")
            messages = [{**message, "content": ""} if calls_of(message) else message for message in messages]
        return one_call_per_turn(Chat(messages, [])).messages if one_call_per_turn in fallbacks else messages

    def _adapted(self, messages: Sequence[Message], tools: Tools) -> tuple[Chat, list[Fallback]]:
        chat = Chat(list(map(self._normalized, messages)), [*(self.template.arguments.get("tools") or ()), *tools])
        if (split := text_before_results(chat)) != chat and self._shows_text_after_results:
            self.note("the text beside a tool call is shown before the call")
            chat = split
        probe = Probe(chat)
        if (fallbacks := self._fallbacks.get(shape := repr(probe.chat))) is None:
            if len(self._fallbacks) >= _CACHED_SHAPES:
                self._fallbacks.clear()
            fallbacks = self._fallbacks[shape] = self._choose_fallbacks(probe)
            for fallback in fallbacks:
                self.note(FALLBACKS[fallback])
        return chat, fallbacks

    def for_probes(self) -> Self:
        """A copy for conversations that no model will read, whose adaptations are neither recorded nor logged."""
        other = copy.copy(self)
        other.adaptations, other._fallbacks, other._logs = set(), {}, False
        return other

    @cached_property
    def end_of_turn(self) -> EndOfTurn:
        return end_of_turn(self.template)

    @property
    def renders_tool_calls(self) -> bool:
        """Whether the template has a syntax of its own for tool calls."""
        return self._argument_type is not None

    def _normalized(self, message: Message) -> Message:
        content = message.get("content") or ""
        if not isinstance(content, str) and all(part["type"] == "text" for part in content):
            content = "".join(part["text"] for part in content)
        if message["role"] == "developer" and not self._has_developer_role:
            self.note("developer messages are shown as system messages")
            return {**message, "role": "system", "content": content}
        return {**message, "content": content}

    def _choose_fallbacks(self, probe: Probe) -> list[Fallback]:
        """Add fallbacks until the probe renders in full, then remove those that are not needed."""
        if (cause := self._problem(probe, [])) is None:
            return []
        chosen: list[Fallback] = []
        for fallback in _effective(FALLBACKS, probe.chat):
            chosen.append(fallback)
            if self._problem(probe, chosen) is None:
                return self._fewest(probe, chosen)
        raise InputError(
            f"{cause.rstrip('.')}. It shows this conversation in no other form either. Give another template with "
            "--chat-template FILE."
        )

    def _fewest(self, probe: Probe, chosen: list[Fallback]) -> list[Fallback]:
        for needless in reversed(chosen[:-1]):
            fewer = [fallback for fallback in chosen if fallback is not needless]
            if self._problem(probe, fewer) is None:
                return self._fewest(probe, fewer)
        return list(_effective(chosen, probe.chat))

    def _problem(self, probe: Probe, fallbacks: list[Fallback]) -> str | None:
        try:
            text = self._render(probe.chat, fallbacks)
        except InputError as error:
            return str(error)
        lost = probe.lost_in(text) or self._lost_media(probe.chat, fallbacks, text)
        return lost and f"the chat template drops {lost}"

    def _lost_media(self, chat: Chat, fallbacks: list[Fallback], text: str) -> str | None:
        """A media placeholder cannot be searched for, so check whether the text changes when the part is removed."""
        for index, message in enumerate(chat.messages):
            if isinstance(parts := message["content"], str):
                continue
            for kind in sorted({part["type"] for part in parts} - {"text"}):
                without = {**message, "content": [part for part in parts if part["type"] != kind]}
                messages = [*chat.messages[:index], without, *chat.messages[index + 1 :]]
                with suppress(InputError):
                    if self._render(chat._replace(messages=messages), fallbacks) == text:
                        return f"the {kind} of message {index + 1} ({message['role']})"
        return None

    def _render(self, chat: Chat, fallbacks: list[Fallback], reply: bool | None = None) -> str:
        if chat.tools:
            chat = chat._replace(calls_are_text=not self.renders_tool_calls)
        for fallback in fallbacks:
            chat = fallback(chat)
        messages = chat.messages
        if any(map(calls_of, messages)) and self._argument_type is str:
            messages = list(map(_with_encoded_arguments, messages))
        return self.template.render(messages, chat.tools, reply=reply)

    @cached_property
    def _argument_type(self) -> type | None:
        """Whether the template takes a call's arguments as an object or as JSON text. None if it shows no calls."""
        called = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": "", "name": "probe", "tool_call_id": _CALL["id"]}
        probe = Probe(Chat([{"role": "user", "content": "Call it."}, called, result], []))
        sent = probe.chat.messages
        for kind, messages in ((dict, sent), (str, list(map(_with_encoded_arguments, sent)))):
            with suppress(InputError):
                if "tool call" not in (probe.lost_in(self.template.render(messages, reply=True)) or ""):
                    return kind
        return None

    @cached_property
    def _shows_text_after_results(self) -> bool:
        """Gemma 4's template takes the text beside a call for the answer, after which the model would get no turn."""
        called = {"role": "assistant", "content": "Probe0Text", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": "Probe0Result", "name": "probe", "tool_call_id": _CALL["id"]}
        text = self.template.try_render([{"role": "user", "content": "Call it."}, called, result])
        return "Probe0Text" in text.partition("Probe0Result")[2]

    @cached_property
    def _has_developer_role(self) -> bool:
        """Whether the template handles the developer role. One that just prints any role's name does not."""
        known, unknown = (
            self.template.try_render([{"role": role, "content": "Probe0Rule"}, {"role": "user", "content": "Hello."}])
            for role in ("developer", "stranger")
        )
        return "probe0rule" in known.lower() and known.lower() != unknown.lower().replace("stranger", "developer")

    def note(self, adaptation: str) -> None:
        """Record a change made for the template's sake, and log it once."""
        if self._logs and adaptation not in self.adaptations:
            self.adaptations.add(adaptation)
            logger.info("To fit the chat template, %s.", adaptation)


def _effective(fallbacks: Iterable[Fallback], chat: Chat) -> Iterator[Fallback]:
    """Those that change the conversation when they are applied in turn."""
    return (fallback for fallback in fallbacks if chat != (chat := fallback(chat)))


def _with_encoded_arguments(message: Message) -> Message:
    calls = []
    for call in calls_of(message):
        function = function_of(call)
        if not isinstance(arguments := function.get("arguments", {}), str):
            function = {**function, "arguments": to_json(arguments)}
        calls.append({**call, "function": function} if "function" in call else function)
    return {**message, "tool_calls": calls} if calls else message
