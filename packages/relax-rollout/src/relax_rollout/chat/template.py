"""A tokenizer's chat template, with the run's arguments and a fixed date."""

import datetime
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from relax_core import InputError, Message
from relax_rollout.chat.fallbacks import parts_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = "PreTrainedTokenizerBase"
Tools = Sequence[Mapping[str, Any]]

# transformers gives no way to replace its strftime_now, so this macro of the same name shadows it.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set clock = namespace(text=format) %}"
    "{% for code, value in CODES.items() %}{% set clock.text = clock.text.replace(code, value) %}{% endfor %}"
    "{{ clock.text }}{% endmacro %}\n"
)
_TIME_CODE = re.compile(r"%-?[aAbBcCdDeFGgHIjmMpRSTuUVwWxXyYzZ]")
_DATE_LINE = re.compile(r"\bdate(?::| is) (\d{4}-\d\d-\d\d|\d\d? \w+ \d{4}|\w+ \d\d?, \d{4})", re.IGNORECASE)
_DATE_FORMATS = ("%Y-%m-%d", "%d %b %Y", "%d %B %Y", "%B %d, %Y")


class ChatTemplate:
    """Renders messages as they are. Content is text, or a list of parts as `as_parts` makes them.

    For a template that calls `strftime_now`, the time is midnight of `date`. The default is today.
    """

    def __init__(
        self, tokenizer: Tokenizer, arguments: Mapping[str, Any] | None = None, date: datetime.date | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.arguments = dict(arguments or {})
        self.source = str(self.arguments.get("chat_template") or tokenizer.chat_template or "")
        self._date = date or datetime.date.today()

    def render(self, messages: Sequence[Message], tools: Tools = (), *, reply: bool | None = None) -> str:
        """`reply` is `add_generation_prompt`. None leaves that to the run's arguments."""
        arguments = {"add_generation_prompt": not self.arguments.get("continue_final_message"), **self.arguments}
        if reply is not None:
            arguments |= {"add_generation_prompt": reply, "continue_final_message": False}
        arguments.pop("tools", None)
        if tools:
            arguments["tools"] = list(tools)
        conversation = [_with_parts(message) if self.reads_only_parts else dict(message) for message in messages]
        return self._apply(conversation, arguments)

    def try_render(self, messages: Sequence[Message], *, reply: bool = True) -> str:
        """Empty if the template refuses the messages."""
        with suppress(InputError):
            return self.render(messages, reply=reply)
        return ""

    @cached_property
    def reads_only_parts(self) -> bool:
        """Whether the template needs content as a list of parts, and renders nothing for a string."""
        question = {"role": "user", "content": "Is this text shown?"}
        arguments = self.arguments | {"add_generation_prompt": True, "continue_final_message": False}
        for as_parts, message in enumerate([question, _with_parts(question)]):
            with suppress(InputError):
                if question["content"] in self._apply([message], arguments):
                    return bool(as_parts)
        return False

    def unread_arguments(self) -> list[str]:
        """The arguments that neither transformers nor the template reads, such as a misspelt one."""
        known = {*inspect.signature(self.tokenizer.apply_chat_template).parameters, *re.findall(r"\w+", self.source)}
        return [name for name in self.arguments if name not in known]

    def _apply(self, conversation: list[dict[str, Any]], arguments: dict[str, Any]) -> str:
        try:
            if "strftime_now" in self.source:
                source = self.tokenizer.get_chat_template(arguments.get("chat_template"), arguments.get("tools"))
                arguments = arguments | {"chat_template": _with_date(source, self._date)}
            return str(self.tokenizer.apply_chat_template(conversation, tokenize=False, **arguments))
        except Exception as error:  # A template is a program, and can raise anything.
            raise InputError(f"the chat template refused this prompt: {error}") from error


@cache
def _with_date(source: str, date: datetime.date) -> str:
    codes = {code: date.strftime(code) for code in sorted(set(_TIME_CODE.findall(source)))}
    return _CLOCK.replace("CODES", json.dumps(codes)) + source


def date_in(prompt: str) -> datetime.date | None:
    """The date that a published template wrote into a rendered prompt, as in "Today Date: 02 Jan 2026"."""
    for written in _DATE_LINE.findall(prompt):
        for date_format in _DATE_FORMATS:
            with suppress(ValueError):
                return datetime.datetime.strptime(written, date_format).date()
    return None


def _with_parts(message: Message) -> dict[str, Any]:
    return {**message, "content": parts_of(message.get("content") or "")}
