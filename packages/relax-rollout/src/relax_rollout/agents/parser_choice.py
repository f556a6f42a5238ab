"""Choose a model's parsers by having each candidate read a reply that its chat template wrote."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from relax_core import InputError, Message
from relax_rollout.agents.response_templates import CALL_SYNTAXES, THINKING_SYNTAXES
from relax_rollout.agents.tool_parsers import Parser, TemplateParser, built_in, load_parser
from relax_rollout.chat.fallbacks import HOW_TO_CALL
from relax_rollout.chat.turns import common_prefix
from relax_rollout.data.rendering import ChatRenderer

logger = logging.getLogger(__name__)

_OWN = "auto"
_CALL = {"name": "probe_tool", "arguments": {"word": "probe_word"}}
_SCHEMA = {
    "name": "probe_tool",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
}
_TOOLS = [{"type": "function", "function": _SCHEMA}]
_ASKED = {"role": "user", "content": "Hello."}
_CALLED: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "probe0000", "type": "function", "function": _CALL}],
}
_RESULT: Message = {"role": "tool", "tool_call_id": "probe0000", "name": "probe_tool", "content": "probe_result"}
_THOUGHT = "probe_thought"
_UNKNOWN_SYNTAX = (
    "Cannot tell from the chat template how the model writes a tool call. Set --tool-call-parser to one of "
    f"{', '.join(CALL_SYNTAXES)} or your own function."
)


class Parsers(NamedTuple):
    with_calls: Parser
    without_calls: Parser
    tool_error: str | None = None
    """Why tools cannot be used with this template, if they cannot."""


class _Written(NamedTuple):
    """A reply as the template writes it, between the text before it and its end of turn."""

    prompt: str
    text: str
    end: str


def choose_parsers(render: ChatRenderer, end_of_turn: re.Pattern[str], name: str | None) -> Parsers:
    """`name` is the `tool_call_parser` setting, or None where replies hold no calls."""
    probe = _Prober(render, end_of_turn)
    thinking = next((each for each in THINKING_SYNTAXES if probe.reads_thinking(built_in(None, each))), None)
    plain = built_in(None, thinking)
    candidates = {each: built_in(each, thinking) for each in CALL_SYNTAXES}
    if name in (None, "auto") and (own := _own_parser(probe, render)):
        candidates = {_OWN: own} | candidates
        plain = own.without_calls() if own.splits_thinking else plain
    if name is None:
        return Parsers(plain, plain)

    given = None if name == "auto" else load_parser(name, thinking)
    try:
        prompt, written = probe.prompt(), probe.call()
    except InputError as error:
        return Parsers(plain, plain, f"Tools cannot be used: {error}")
    if not render.renders_tool_calls and HOW_TO_CALL not in prompt:
        # The template writes no call to check against. It shows the tools, and may say how to call them.
        declared = _OWN in candidates and "tool_calls" in candidates[_OWN].template["fields"]
        chosen = given or candidates.get(_OWN if declared else "hermes" if "<tool_call>" in prompt else "")
        return Parsers(chosen or plain, plain, None if chosen else _UNKNOWN_SYNTAX)

    if _OWN in candidates and not _reads_call(candidates[_OWN], written):
        candidates[_OWN] = replace(candidates[_OWN], end_token=written.end)
    reader = next((each for each, parser in candidates.items() if _reads_call(parser, written)), None)
    if given and _reads_call(given, written):
        return Parsers(given, plain)
    if reader and not given:
        if _OWN in candidates and reader != _OWN:
            logger.warning("The tokenizer's response_template cannot read the template's calls. Using %s.", reader)
            plain = built_in(None, thinking)
        return Parsers(candidates[reader], plain)
    who = f"tool_call_parser {name} cannot" if given else "No built-in parser can"
    fix = reader or "a function of your own that reads this, as file.py:function"
    problem = f"{who} read a tool call as the chat template writes it, so every call would fail: {written.text!r}."
    return Parsers(plain, plain, f"{problem} Set --tool-call-parser to {fix}.")


class _Prober:
    def __init__(self, render: ChatRenderer, end_of_turn: re.Pattern[str]) -> None:
        self._render, self._end_of_turn = render.for_probes(), end_of_turn
        self._thoughts: list[_Written] = []
        # Some templates show thinking only beside a call, and others only beside an answer.
        answered: Message = {"role": "assistant", "content": "probe_word"}
        for reply, *rest in ([_CALLED, _RESULT], [answered]):
            with suppress(InputError):
                self._thoughts.append(self._written({**reply, "reasoning_content": _THOUGHT}, *rest))

    def prompt(self) -> str:
        return self._render([_ASKED], _TOOLS, add_generation_prompt=True)

    def call(self) -> _Written:
        return self._written(_CALLED, _RESULT)

    def reads_thinking(self, parser: Parser) -> bool:
        """False also where the template does not take thinking as a field of the message."""
        for prompt, text, _ in self._thoughts:
            with suppress(ValueError):
                if parser(text, prompt).thinking == _THOUGHT:
                    return True
        return False

    def _written(self, *messages: Message) -> _Written:
        whole = self._render([_ASKED, *messages], _TOOLS, add_generation_prompt=len(messages) > 1)
        # Some templates move the system message to the last turn, so only what follows the question is compared.
        prompt, whole = (text.partition("Hello.")[2] for text in (self.prompt(), whole))
        reply = whole.removeprefix(shared := common_prefix(prompt, whole)).partition("probe_result")[0]
        before, argument, after = reply.partition("probe_word")
        if end := self._end_of_turn.search(after):
            after = after[: end.start()]
        if text := self._render.end_of_turn.text:
            after = after.partition(text)[0]
        return _Written(shared, before + argument + after, end[0] if end else "")


def _own_parser(probe: _Prober, render: ChatRenderer) -> TemplateParser | None:
    """The parser of the tokenizer's own response template, if it has one."""
    from transformers.utils.chat_parsing import ResponseParser

    if not (template := getattr(render.template.tokenizer, "response_template", None)):
        return None
    try:
        ResponseParser(template, prefix="")
    except ValueError as error:
        logger.warning("The tokenizer's response_template is not valid, and is not used: %s", error)
        return None
    return TemplateParser(template, probe.reads_thinking(TemplateParser(template, True)))


def _reads_call(parser: Parser, written: _Written) -> bool:
    try:
        found = parser(written.text, written.prompt, _TOOLS).calls
    except Exception:  # The user's parser can raise anything, and then it does not read the call.
        return False
    return [{key: call[key] for key in _CALL} for call in found] == [_CALL]
