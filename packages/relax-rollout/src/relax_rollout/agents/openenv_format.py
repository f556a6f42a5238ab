"""Between the model's messages and an OpenEnv environment's actions and observations."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from relax_rollout.agents.content import Content, as_content, text_of
from relax_rollout.agents.mcp_results import result_content

_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)


class ActionFormat:
    """An action that needs one text field is the reply itself. Any other is written as JSON."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        needed = schema.get("required") or list(self._fields)
        self._only = needed[0] if len(needed) == 1 else None
        field = self._fields.get(self._only, {})
        self._is_text = field.get("type") == "string" and "enum" not in field
        self.may_call_tools = "tool_name" in self._fields or self._fields.keys() <= {"type"}
        shown = {key: schema[key] for key in ("required", "$defs") if key in schema} | {"properties": self._fields}
        self.instruction = None if self._is_text else f"Reply with a JSON object in this schema: {json.dumps(shown)}"

    def read(self, reply: str) -> dict[str, Any]:
        """Raises ValueError with a message for the model."""
        if self._is_text and self._only:
            return {self._only: reply.strip()}
        text = (_FENCED.findall(reply) or [reply])[-1].strip()
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
        if isinstance(value, dict):
            return value
        if not self._only:
            raise ValueError("the reply is not a JSON object")
        return {self._only: value}

    def fault_in(self, action: Mapping[str, Any], error: Mapping[str, Any]) -> str | None:
        """What was wrong with the action. None if the server's error is about something else, such as its own bug."""
        problems = error.get("errors") if error.get("code") == "VALIDATION_ERROR" else None
        names, sent = {*self._fields, *action}, json.dumps(action)
        if not problems or not all(
            names.issuperset(each["loc"][:1]) and json.dumps(each.get("input")) in sent for each in problems
        ):
            return None
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in problems)


def observation_text(observation: Mapping[str, Any], keys: Sequence[str]) -> str:
    """The fields named by `keys`, or all but the metadata. One text field is shown as it is, and others as JSON."""
    filled = {key: value for key, value in observation.items() if value not in (None, "", [], {})}
    shown = {key: filled[key] for key in keys or filled if key in filled and (keys or key != "metadata")}
    if not keys and observation.keys() <= {"metadata"}:  # An environment of tools has nowhere else to put its task.
        shown = filled.get("metadata", {})
    values = list(shown.values())
    return text_of(as_content(values[0] if len(values) == 1 and isinstance(values[0], str) else shown or ""))


def tool_result(observation: Mapping[str, Any], *, images: bool) -> tuple[Content, bool]:
    """What the model reads after a call, and whether it is an error."""
    if error := observation.get("error"):
        return as_content(f"Error: {error.get('message') if isinstance(error, Mapping) else error}"), True
    result = observation.get("result")
    if isinstance(result, Mapping) and isinstance(result.get("content"), list):
        return result_content(result, images=images), bool(result.get("is_error"))
    return observation_text(observation, ()) if "result" not in observation else as_content(result), False
