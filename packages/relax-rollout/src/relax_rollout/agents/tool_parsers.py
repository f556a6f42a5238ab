"""Parsers that split a reply into content, thinking and tool calls: a response template, or the user's function."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from relax_core import InputError, import_function, suggest
from relax_rollout.agents.response_templates import CALL_SYNTAXES, ResponseTemplate, response_template
from relax_rollout.chat.fallbacks import function_of
from relax_rollout.chat.probes import REASONING_FIELDS
from relax_rollout.chat.template import Tools
from relax_rollout.chat.thinking import THINKING_END

Call = Mapping[str, Any]
"""A `name`, a dict of `arguments`, and an `id` if the model wrote one."""

_PROMPT_TAIL = 1000  # A response template needs only the start of the assistant's turn.
_NEXT_LINE = re.compile(r"(?<=\))\s*\n")


class Parsed(NamedTuple):
    content: str
    thinking: str = ""
    calls: Sequence[Call] = ()


class Parser(Protocol):
    def __call__(self, text: str, prompt: str = "", tools: Tools = ()) -> Parsed:
        """`prompt` may have opened the thinking, and `tools` type the arguments. A bad call raises ValueError."""


@dataclass(frozen=True)
class TemplateParser:
    """Unless it `splits_thinking`, the thinking stays in the content, for a chat template that expects it there."""

    template: ResponseTemplate
    splits_thinking: bool
    call_marker: str = "(?!)"
    end_token: str = ""
    """For a template that needs the end of turn, which a reply's text lacks."""

    def __call__(self, text: str, prompt: str = "", tools: Tools = ()) -> Parsed:
        answer_start = 0 if self.splits_thinking else max((m.end() for m in THINKING_END.finditer(text)), default=0)
        prefix = prompt[-_PROMPT_TAIL:] if self.splits_thinking else ""
        message = _parse_response(text[answer_start:] + self.end_token, self.template, prefix, tools)
        calls = [_checked(entry, tools) for entry in _entries(message.get("tool_calls", []), tools)]
        content = text[:answer_start] + (answer := str(message.get("content") or "").removesuffix(self.end_token))
        if re.search(self.call_marker, answer):
            raise ValueError("the call is not closed, or does not follow the format")
        if not (calls or self.splits_thinking):
            return Parsed(text)
        thinking = str(next(filter(None, map(message.get, REASONING_FIELDS)), "")).strip()
        # Whitespace beside a marker is not content.
        return Parsed(content if content == text else content.strip(), thinking, calls)

    def without_calls(self) -> "TemplateParser":
        fields = {name: field for name, field in self.template["fields"].items() if name != "tool_calls"}
        return TemplateParser({**self.template, "fields": fields or {"content": {}}}, self.splits_thinking)


def built_in(name: str | None, thinking: str | None = None) -> TemplateParser:
    """The parser of a syntax in `CALL_SYNTAXES` and one in `THINKING_SYNTAXES`. Either may be None."""
    calls = CALL_SYNTAXES[name] if name else None
    return TemplateParser(response_template(thinking, calls), bool(thinking), calls.marker if calls else "(?!)")


def load_parser(name: str, thinking: str | None) -> Parser:
    """A user's function takes the reply's text, and returns the text without its calls and a list of the calls."""
    if name in CALL_SYNTAXES:
        return built_in(name, thinking)
    if ":" not in name and "." not in name:
        raise InputError(f"There is no tool_call_parser '{name}'. {suggest(name, ['auto', *CALL_SYNTAXES])}")
    function = import_function(name)

    def checked(text: str, prompt: str = "", tools: Tools = ()) -> Parsed:
        match result := function(text):
            case (str(content), list(calls)) if all(map(_is_call, calls)):
                return Parsed(content, calls=calls)
        raise TypeError(f"{name} returned {result!r}, not (text, [{{'name': ..., 'arguments': {{...}}}}, ...]).")

    try:
        checked("Hello.")
    except Exception as error:
        raise InputError(f"tool_call_parser fails on a reply with no call: {error}") from error
    return checked


def _parse_response(text: str, template: ResponseTemplate, prefix: str, tools: Tools) -> dict[str, Any]:
    from transformers.utils.chat_parsing import parse_response

    try:
        return parse_response(text, dict(template), prefix=prefix, tools=[dict(tool) for tool in tools])
    except (ValueError, KeyError, RecursionError) as error:
        if isinstance(error.__cause__, json.JSONDecodeError):
            raise ValueError(f"the call is not valid JSON: {error.__cause__}") from None
        raise ValueError(f"the call cannot be read: {str(error).splitlines()[0]}") from None


def _entries(found: Any, tools: Tools) -> Iterator[Any]:
    """The calls in a template's `tool_calls` field, where one match may hold several."""
    for match in found if isinstance(found, list) else [found]:
        if isinstance(match, str):  # Python calls, one a line. In brackets they are LFM2's syntax.
            listed = f"<|tool_call_start|>[{_NEXT_LINE.sub(',', match.strip())}]"
            match = _parse_response(listed, built_in("lfm2").template, "", tools)["tool_calls"][0]
        yield from match if isinstance(match, list) and match else [match]


def _checked(entry: Any, tools: Tools) -> Call:
    function = function_of(entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    try:
        arguments = function.get("arguments", function.get("parameters", {}))
        call: dict[str, Any] = {
            "name": function.get("name"),
            "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
        }
        json.dumps(call, ensure_ascii=False).encode()  # This raises on an escaped lone surrogate.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the call is not valid JSON: {error}") from None
    if not _is_call(call):
        raise ValueError("a call needs a name, and an object of arguments")
    for schema in map(function_of, tools):
        if schema.get("name") == call["name"]:
            call["arguments"] = {key: _typed(value, schema, key) for key, value in call["arguments"].items()}
    return call | {"id": entry["id"]} if re.fullmatch("[A-Za-z0-9]{9}", str(entry.get("id"))) else call


def _typed(value: Any, tool: Mapping[str, Any], key: str) -> Any:
    """Decode a list or object that transformers leaves as text: one in Python's notation, or typed by a `$ref`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with suppress(LookupError, TypeError, AttributeError):  # An outside agent's schema can have any shape.
        schema = tool["parameters"]["properties"][key]
        options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
        kinds = str(["object" if "$ref" in option else option.get("type") for option in options])
        if "string" not in kinds and ("object" in kinds or "array" in kinds):
            for decode in (json.loads, ast.literal_eval):
                with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
                    return json.loads(json.dumps(decode(value.strip()), ensure_ascii=False).encode())
    return value


def _is_call(call: object) -> bool:
    return isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)
