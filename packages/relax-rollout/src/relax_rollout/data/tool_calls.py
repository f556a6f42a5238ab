"""The tool calls in a conversation, in the one form that chat templates expect."""

from typing import Any

from relax_rollout.data.cells import from_text, spelled_in
from relax_rollout.data.row import Place, describe


def calls_in(value: Any, place: Place, message: str) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": {"name", "arguments"}}`, with an object for the arguments."""
    if isinstance(value, str):
        value = from_text(value, place, f"the tool call in {message}") if value.strip() else []
    calls = value if isinstance(value, list) else [value]
    return [_call(call, place, f"tool call {n} in {message}") for n, call in enumerate(calls, start=1)]


def _call(value: Any, place: Place, name: str) -> dict[str, Any]:
    call = _without_nulls(spelled_in(value, place))
    if "function" not in call:
        outer = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = outer | {"type": "function", "function": call}
    function = _without_nulls(spelled_in(call["function"], place))
    if not isinstance(function.get("name"), str):
        raise place.error(f"{name} must be an object with 'function.name' or 'name'.")
    arguments = function["arguments"] if "arguments" in function else function.pop("parameters", {})
    if isinstance(arguments, str):  # OpenAI's API gives JSON text, which a template would encode again.
        arguments = from_text(arguments, place, f"'arguments' of {name}") if arguments.strip() else {}
    if not isinstance(arguments, dict):
        raise place.error(f"'arguments' of {name} must be an object, but is {describe(arguments)}.")
    return call | {"type": call.get("type", "function"), "function": function | {"arguments": arguments}}


def _without_nulls(value: Any) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
