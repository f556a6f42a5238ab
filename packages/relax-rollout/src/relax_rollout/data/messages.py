"""Checks on a prompt that is a conversation."""

from typing import Any

from relax_core.errors import suggest
from relax_rollout.data.row import Place, describe

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")


def checked_messages(values: list[Any], place: Place, key: str) -> list[Message]:
    """Many templates skip a message they do not understand, so mistakes are caught before them."""
    messages = [_checked(value, place, f"message {number} of '{key}'") for number, value in enumerate(values, 1)]
    if not any(message["content"].strip() for message in messages if message["role"] != "system"):
        raise place.error(f"the prompt '{key}' is empty: it needs a message with content besides a system message.")
    return messages


def _checked(value: Any, place: Place, name: str) -> Message:
    if not isinstance(value, dict):
        raise place.error(f"{name} must be an object with 'role' and 'content', but is {describe(value)}.")
    # Parquet gives every message the keys of all the others, as nulls.
    message = {key: item for key, item in value.items() if item is not None}
    if "tool_calls" in message:
        message.setdefault("content", "")
    for key in ("role", "content"):
        if key not in value and key not in message:
            raise place.error(f"{name} has no '{key}'. Its keys are: {', '.join(value) or 'none'}.")
        if not isinstance(message.get(key), str):
            raise place.error(f"'{key}' in {name} must be text, but is {describe(message.get(key))}.")
    if (role := message["role"].strip().lower()) not in ROLES:
        raise place.error(f"{name} has the unknown role '{message['role']}'. {suggest(role, ROLES)}")
    return message | {"role": role}
