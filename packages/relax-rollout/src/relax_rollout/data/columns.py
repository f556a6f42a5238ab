"""Picks a row's prompt, label and metadata out of its columns."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from relax_core.errors import suggest
from relax_rollout.data.messages import Message, checked_messages
from relax_rollout.data.row import Place, Row, describe

_ABSENT = object()


class Example(NamedTuple):
    """A checked row, not yet tokenised."""

    place: Place
    prompt: str | list[Message]
    label: Any
    metadata: dict[str, Any] | None


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The keys to read. `setting_prefix` lets a message name the setting that would fix it."""

    input_key: str
    label_key: str | None
    metadata_key: str
    setting_prefix: str = ""

    def pick(self, row: Row) -> Example:
        return Example(row.place, self._prompt(row), self._label(row), self._metadata(row))

    def _required(self, row: Row, key: str, setting: str) -> Any:
        value = _look_up(row.columns, key)
        if value is _ABSENT:
            names = list(_dotted_names(row.columns))
            same_but_for_case = [name for name in names if name.strip().lower() == key.lower()]
            if same_but_for_case:
                hint = f"Did you mean '{same_but_for_case[0]}'?"
            else:
                hint = suggest(key, names) if names else "The row is empty."
            raise row.place.error(f"no column '{key}' ({self.setting_prefix}{setting}). {hint}")
        return value

    def _prompt(self, row: Row) -> str | list[Message]:
        key = self.input_key
        prompt = self._required(row, key, "input_key")
        if isinstance(prompt, list):
            return checked_messages(prompt, row.place, key)
        if not isinstance(prompt, str):
            raise row.place.error(f"the prompt '{key}' must be text or a list of messages, but is {describe(prompt)}.")
        if not prompt.strip():
            raise row.place.error(f"the prompt '{key}' is empty.")
        return prompt

    def _label(self, row: Row) -> Any:
        # A column 'Label' is surely meant as the label, so it is reported rather than passed over.
        if self.label_key is None and not any(name.strip().lower() == "label" for name in row.columns):
            return None
        key = self.label_key or "label"
        label = self._required(row, key, "label_key")
        if isinstance(label, float) and not math.isfinite(label):
            raise row.place.error(f"the label '{key}' is {label}, which no answer can match.")
        return label

    def _metadata(self, row: Row) -> dict[str, Any] | None:
        key = self.metadata_key
        metadata = _look_up(row.columns, key)
        if isinstance(metadata, str):
            # A CSV cell can hold an object only as JSON text.
            try:
                metadata = json.loads(metadata) if metadata.strip() else None
            except (ValueError, RecursionError):
                raise row.place.error(f"the metadata '{key}' must be an object, but is text and not JSON.") from None
        if metadata is None or metadata is _ABSENT:
            return None
        if not isinstance(metadata, dict):
            raise row.place.error(f"the metadata '{key}' must be an object, but is {describe(metadata)}.")
        if metadata.get("custom_rm_path") is not None:
            raise row.place.error(
                f"'{key}' sets custom_rm_path. That imports code, so only the config may set it. Remove it."
            )
        if not isinstance(rm_type := metadata.get("rm_type"), str | None):
            raise row.place.error(f"'{key}.rm_type' must be text, but is {describe(rm_type)}.")
        # Parquet writes null for a key that only other rows have, which must not hide the source's reward.
        return {name: value for name, value in metadata.items() if value or name not in ("rm_type", "custom_rm_path")}


def _look_up(columns: dict[str, Any], key: str) -> Any:
    """A column with dots in its name wins over a path into nested objects."""
    if key in columns:
        return columns[key]
    for name, value in columns.items():
        if isinstance(value, dict) and key.startswith(f"{name}."):
            found = _look_up(value, key.removeprefix(f"{name}."))
            if found is not _ABSENT:
                return found
    return _ABSENT


def _dotted_names(columns: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in columns.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{prefix}{name}.")
