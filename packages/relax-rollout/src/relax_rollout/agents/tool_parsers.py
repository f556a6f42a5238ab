"""Tool-call parsers.

A parser takes the reply's text. It returns the text without its calls, and the calls, each a dict with a `name` and
a dict of `arguments`. It raises ValueError for a malformed call.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relax_core import InputError, import_function, suggest

Call = Mapping[str, Any]
Parser = Callable[[str], tuple[str, Sequence[Call]]]


def hermes(text: str) -> tuple[str, list[Call]]:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, any number of times, as Qwen writes it too."""
    thinking, end, answer = text.rpartition("</think>")
    content, *blocks = answer.split("<tool_call>")
    calls = []
    for block in blocks:
        body, closed, after = block.rpartition("</tool_call>")
        if not closed:
            raise ValueError("<tool_call> is not closed")
        calls.append(_json_call(body))
        content += after.rstrip()
    return ((thinking + end + content).strip() if calls else text), calls


def llama3(text: str) -> tuple[str, list[Call]]:
    """The whole reply is `{"name": ..., "parameters": {...}}`. Other JSON is an answer."""
    body = text.strip().removeprefix("<|python_tag|>").lstrip()
    if body.startswith("{") and '"name"' in body and ('"parameters"' in body or '"arguments"' in body):
        return "", [_json_call(body)]
    return text, []


def no_calls(text: str) -> tuple[str, list[Call]]:
    return text, []


BUILT_IN: dict[str, Parser] = {"hermes": hermes, "llama3": llama3}


def load_parser(name: str) -> Parser:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name and "." not in name:
        raise InputError(f"There is no tool_call_parser '{name}'. {suggest(name, ['auto', *BUILT_IN])}")
    function = import_function(name)

    def checked(text: str) -> tuple[str, Sequence[Call]]:
        match result := function(text):
            case (str(content), list(calls)) if all(map(_is_call, calls)):
                return content, calls
        raise TypeError(f"{name} returned {result!r}, not (text, [{{'name': ..., 'arguments': {{...}}}}, ...]).")

    try:
        checked("Hello.")
    except Exception as error:
        raise InputError(f"tool_call_parser fails on a reply with no call: {error}") from error
    return checked


def _is_call(call: object) -> bool:
    return isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)


def _json_call(text: str) -> Call:
    try:
        fields = json.loads(text)
        arguments = fields.get("arguments", fields.get("parameters", {})) if isinstance(fields, dict) else None
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(fields, ensure_ascii=False).encode()  # This raises on an escaped lone surrogate.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the call is not valid JSON: {error}") from None
    if arguments is None or not _is_call(call := {"name": fields.get("name"), "arguments": arguments}):
        raise ValueError("a call needs a name, and an object of arguments")
    return call
