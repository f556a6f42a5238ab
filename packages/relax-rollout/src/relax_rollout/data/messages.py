"""Normalize a conversation and its tool schemas, in any of the common layouts.

A normalized message has a `role` from `ROLES`, text for `content` with a marker for each media file, and `tool_calls`
in the form that chat templates expect. Other keys stay as they are.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from relax_core import suggest
from relax_rollout.data.cells import parse_if_json, parse_json
from relax_rollout.data.content_parts import Piece, as_text, is_part, parse_part
from relax_rollout.data.row import Place, type_of

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
# ShareGPT's speakers, Gemini's 'model', and OpenAI's older name for a tool.
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*["']?\{""")
_SPEAKER = re.compile(rf"""["'](role|from)\\?["']\s*:\s*\\?["']({"|".join([*ROLES, *_ROLE_ALIASES])})\\?["']""", re.I)
_OBJECT_OPENING = re.compile(r"""\s*(\[\s*["']?)?\{\s*\\?["']""")
_NESTED = ("function", "parameters", "properties", "items")
_LITERAL = ("default", "const", "enum", "examples")


class Turn(NamedTuple):
    message: Message
    pieces: list[Piece]
    """The texts and media parts of its content, in order."""


def messages_in_text(text: str, place: Place, key: str) -> list[Any] | None:
    """The list of messages in a text such as a CSV cell. None for any other text."""
    if not (_LIST_OF_OBJECTS.match(text) and _SPEAKER.search(text)):
        return None
    # Text that continues after a complete list, or that never mentions content, is a question about such a list.
    if not re.search("content|value|tool_calls", text) or _has_trailing_text(text):
        return None
    values: list[Any] = parse_json(text, place, f"the list of messages in '{key}'")
    return values


def is_sharegpt(value: Any) -> bool:
    return isinstance(value, dict) and value.get("role") is None and "from" in value


def _has_trailing_text(text: str) -> bool:
    try:
        _, end = json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return False
    return end < len(text.strip())


def read_turn(value: Any, folder: Path, place: Place, name: str) -> Turn:
    """Many templates skip a message they do not understand, so mistakes are caught before them."""
    if not isinstance(value := parse_if_json(value, place), dict):
        raise place.error(f"{name} must be an object with 'role' and 'content', but is {type_of(value)}.")
    if is_sharegpt(value):
        renamed = {new: value[old] for old, new in (("from", "role"), ("value", "content")) if old in value}
        value = {key: item for key, item in value.items() if key not in ("from", "value")} | renamed
    # A file saved from a table gives every message the keys of all the others, as nulls.
    message = _without_nulls(value)
    speaker = _text(value, "role", place, name).strip().lower()
    if (role := _ROLE_ALIASES.get(speaker, speaker)) not in ROLES:
        raise place.error(f"{name} has the unknown role '{message['role']}'. {suggest(role, ROLES)}")

    keys = ["content"] if speaker == "function_call" else ["tool_calls", "function_call"]
    calls = [call for key in keys if key in message for call in _tool_calls(message.pop(key), place, name)]
    if calls and role != "assistant":
        raise place.error(f"{name} has tool calls, which only an assistant makes, but its role is '{role}'.")
    content = message.get("content")
    if content is None and (calls or value.get("tool_calls") is not None):
        pieces: list[Piece] = []
    elif role == "tool" and _is_structured_result(content):
        pieces = [json.dumps(content, ensure_ascii=False, default=str)]
    elif isinstance(content, list) or is_part(content):
        parts = content if isinstance(content, list) else [content]
        pieces = [parse_part(part, folder, place, f"part {n} of {name}") for n, part in enumerate(parts, start=1)]
    else:
        pieces = [_text(value, "content", place, name)]
    message |= {"role": role, "content": as_text(pieces)} | ({"tool_calls": calls} if calls else {})
    return Turn(message, pieces)


def _is_structured_result(content: Any) -> bool:
    """A tool may return any JSON value."""
    if isinstance(content, list) and content and all(is_part(item) and "type" in item for item in content):
        return False
    return not isinstance(content, str | None)


def _text(message: dict[str, Any], key: str, place: Place, name: str) -> str:
    if key not in message:
        raise place.error(f"{name} has no '{key}'. Its keys are: {', '.join(message) or 'none'}.")
    if not isinstance(text := message[key], str):
        raise place.error(f"'{key}' in {name} must be text, but is {type_of(text)}.")
    return text


def _tool_calls(value: Any, place: Place, message: str) -> list[dict[str, Any]]:
    """Normalize each call to `{"type": "function", "function": {"name", "arguments"}}`, with parsed arguments."""
    if isinstance(value, str):
        value = parse_json(value, place, f"the tool call in {message}") if value.strip() else []
    calls = value if isinstance(value, list) else [value]
    return [_tool_call(call, place, f"tool call {n} in {message}") for n, call in enumerate(calls, start=1)]


def _tool_call(value: Any, place: Place, name: str) -> dict[str, Any]:
    call = _without_nulls(parse_if_json(value, place))
    if "function" not in call:
        outer = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = outer | {"type": "function", "function": call}
    function = _without_nulls(parse_if_json(call["function"], place))
    if not isinstance(function.get("name"), str):
        raise place.error(f"{name} must be an object with 'function.name' or 'name'.")
    arguments = function["arguments"] if "arguments" in function else function.pop("parameters", {})
    if isinstance(arguments, str):  # OpenAI's API gives JSON text, which a template would encode again.
        arguments = parse_json(arguments, place, f"'arguments' of {name}") if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise place.error(f"'arguments' of {name} must be an object, but is {type_of(arguments)}.")
    return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments}}


def _without_nulls(value: Any) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}


def parse_tools(cell: Any, place: Place, key: str) -> list[dict[str, Any]]:
    if isinstance(cell, str):
        cell = parse_json(cell, place, f"'{key}'") if cell.strip() else None
    if not isinstance(cell, list | None):
        raise place.error(f"the tools '{key}' must be a list of JSON schemas, but are {type_of(cell)}.")
    tools = [parse_if_json(tool, place) for tool in cell or ()]
    for number, tool in enumerate(tools, start=1):
        if not tool_name(tool):
            raise place.error(f"tool {number} of '{key}' must be an object with 'function.name' or 'name'.")
    return [_schema(tool, place) for tool in tools]


def holds_tools(cell: Any) -> bool:
    """Whether a cell that no setting named is meant as tool schemas, and is not, say, a list of names."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(first, str):
        return bool(_OBJECT_OPENING.match(first))
    return isinstance(first, dict)


def tool_name(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _schema(value: Any, place: Place) -> Any:
    """Undo what storing a schema in an Arrow table does to it, which files exported from a table keep.

    Nested objects may be JSON text, and the parameters of all the other tools may be listed, as nulls.
    """
    if isinstance(value, list):
        return [_schema(item, place) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: parse_if_json(item, place) if key in _NESTED else item for key, item in value.items()}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {key: parse_if_json(own, place) for key, own in properties.items() if own is not None}
    return {key: item if key in _LITERAL else _schema(item, place) for key, item in schema.items()}
