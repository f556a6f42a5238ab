"""Picks a row's prompt, label and metadata out of its columns."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from relax_core.errors import InputError, suggest
from relax_core.sample import MediaKind
from relax_rollout.data.attachments import File, files_in, holds_bytes, tools_in
from relax_rollout.data.messages import Message, checked_messages
from relax_rollout.data.row import Place, Row, describe

_ABSENT = object()
_VERL_LABEL = "reward_model.ground_truth"
_VERL_MEDIA: dict[MediaKind, str] = {"image": "images", "video": "videos"}


class Example(NamedTuple):
    """A checked row, not yet tokenised."""

    place: Place
    prompt: str | list[Message]
    label: Any
    metadata: dict[str, Any] | None
    files: dict[MediaKind, list[File]]
    tools: list[dict[str, Any]]
    columns: dict[str, Any]
    """The whole row, less its media."""


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The keys to read, with None for the usual one. `setting_prefix` lets a message name the setting to fix."""

    input_key: str | None = None
    label_key: str | None = None
    metadata_key: str | None = None
    setting_prefix: str = ""
    media_keys: Mapping[MediaKind, str] = field(default_factory=dict)
    tool_key: str | None = None
    folder: Path = Path()
    """Where the relative paths of media start."""

    def fitted_to(self, first: Row) -> Self:
        """With verl's or TRL's names for the keys that are unset, if the first row is laid out as theirs are."""
        if not _has(first, "prompt"):
            return self
        if not _has(first, _VERL_LABEL):
            return self if self.input_key or _has(first, "input") else replace(self, input_key="prompt")
        # These win over 'input' and 'label', which such a file may have kept from the dataset it was made of.
        return replace(
            self,
            input_key=self.input_key or "prompt",
            label_key=self.label_key or _VERL_LABEL,
            metadata_key=self.metadata_key or ("extra_info" if _has(first, "extra_info") else None),
            media_keys=self.media_keys or {kind: key for kind, key in _VERL_MEDIA.items() if _has(first, key)},
        )

    def pick(self, row: Row) -> Example:
        row.place.check_nesting(row.columns)
        place, prompt = row.place, self._prompt(row)
        files = {kind: self._files(row, kind, prompt) for kind in self.media_keys}
        tools = tools_in(_optional(row, self.tool_key), place, self.tool_key) if self.tool_key else []
        media = self.media_keys.values()
        rest = {name: cell for name, cell in row.columns.items() if name not in media and not holds_bytes(cell)}
        return Example(place, prompt, self._label(row), self._metadata(row), files, tools, rest)

    def _files(self, row: Row, kind: MediaKind, prompt: str | list[Message]) -> list[File]:
        key = self.media_keys[kind]
        if not _has(row, key) and f"<{kind}>" in str(prompt):
            raise _no_column(row, key, f"multimodal_keys, for the prompt's <{kind}>")
        return files_in(_optional(row, key), self.folder, row.place, key)

    def _required(self, row: Row, key: str, setting: str) -> Any:
        value = _look_up(row.columns, key)
        if value is _ABSENT:
            raise _no_column(row, key, self.setting_prefix + setting)
        return value

    def _prompt(self, row: Row) -> str | list[Message]:
        key = self.input_key or "input"
        prompt = self._required(row, key, "input_key")
        if isinstance(prompt, list):
            return checked_messages(prompt, row.place, key)
        if not isinstance(prompt, str):
            raise row.place.error(f"the prompt '{key}' must be text or a list of messages, but is {describe(prompt)}.")
        if not prompt.strip():
            raise row.place.error(f"the prompt '{key}' is empty.")
        return prompt

    def _label(self, row: Row) -> Any:
        key = self.label_key or "label"
        label = self._required(row, key, "label_key") if self.label_key else _optional(row, key)
        if isinstance(label, float) and not math.isfinite(label):
            raise row.place.error(f"the label '{key}' is {label}, which no answer can match.")
        return label

    def _metadata(self, row: Row) -> dict[str, Any] | None:
        key = self.metadata_key or "metadata"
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
        row.place.check_nesting(metadata)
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
    hint = suggest(key, names) if names else "The row is empty."
    if row.header:
        hint += f" Line {row.header.number} is read as the header, so remove any title above the column names."
    return row.place.error(f"no column '{key}' ({setting}). {hint}")


def _has(row: Row, key: str) -> bool:
    return _look_up(row.columns, key) is not _ABSENT


def _optional(row: Row, key: str) -> Any:
    value = _look_up(row.columns, key)
    return None if value is _ABSENT else value


def _look_up(columns: dict[str, Any], key: str) -> Any:
    """The column of exactly that name, or else a path into nested objects, or else the name in another case."""
    if key in columns:
        return columns[key]
    for name, value in columns.items():
        if isinstance(value, dict) and key.startswith(f"{name}."):
            found = _look_up(value, key.removeprefix(f"{name}."))
            if found is not _ABSENT:
                return found
    wanted = key.lower()
    return next((value for name, value in columns.items() if str(name).strip().lower() == wanted), _ABSENT)


def _dotted_names(columns: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in columns.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{prefix}{name}.")
