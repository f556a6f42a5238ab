"""Picks a row's prompt, label and metadata out of its columns."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from relax_core.errors import InputError, suggest
from relax_core.sample import MediaKind
from relax_rollout.data.attachments import File, files_in, tools_in
from relax_rollout.data.messages import Message, checked_messages
from relax_rollout.data.row import Place, Row, describe

_ABSENT = object()


class Example(NamedTuple):
    """A checked row, not yet tokenised."""

    place: Place
    prompt: str | list[Message]
    label: Any
    metadata: dict[str, Any] | None
    files: dict[MediaKind, list[File]]
    tools: list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The keys to read. `setting_prefix` lets a message name the setting that would fix it."""

    input_key: str
    label_key: str | None
    metadata_key: str
    setting_prefix: str = ""
    media_keys: Mapping[MediaKind, str] = field(default_factory=dict)
    tool_key: str | None = None
    folder: Path = Path()
    """Where the relative paths of media start."""

    def pick(self, row: Row) -> Example:
        place, prompt = row.place, self._prompt(row)
        files = {kind: self._files(row, kind, prompt) for kind in self.media_keys}
        tools = tools_in(_optional(row, self.tool_key), place, self.tool_key) if self.tool_key else []
        return Example(place, prompt, self._label(row), self._metadata(row), files, tools)

    def _files(self, row: Row, kind: MediaKind, prompt: str | list[Message]) -> list[File]:
        key = self.media_keys[kind]
        if _look_up(row.columns, key) is _ABSENT and f"<{kind}>" in str(prompt):
            raise _no_column(row, key, f"multimodal_keys, for the prompt's <{kind}>")
        return files_in(_optional(row, key), self.folder, row.place, key)

    def _required(self, row: Row, key: str, setting: str) -> Any:
        value = _look_up(row.columns, key)
        if value is _ABSENT:
            raise _no_column(row, key, self.setting_prefix + setting)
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
        metadata = _optional(row, key)
        if isinstance(metadata, str):
            # A CSV cell can hold an object only as JSON text.
            try:
                metadata = json.loads(metadata) if metadata.strip() else None
            except (ValueError, RecursionError):
                raise row.place.error(f"the metadata '{key}' must be an object, but is text and not JSON.") from None
        if metadata is None:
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


def _no_column(row: Row, key: str, setting: str) -> InputError:
    names = list(_dotted_names(row.columns))
    same_but_for_case = [name for name in names if name.strip().lower() == key.lower()]
    if same_but_for_case:
        hint = f"Did you mean '{same_but_for_case[0]}'?"
    else:
        hint = suggest(key, names) if names else "The row is empty."
    return row.place.error(f"no column '{key}' ({setting}). {hint}")


def _optional(row: Row, key: str) -> Any:
    value = _look_up(row.columns, key)
    return None if value is _ABSENT else value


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
