"""Pick a row's prompt, label and metadata out of its columns."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from relax_core import MediaKind
from relax_rollout.data.cells import parse_if_json
from relax_rollout.data.content_parts import MediaPart, holds_bytes
from relax_rollout.data.locations import HUB
from relax_rollout.data.media_columns import MediaColumns
from relax_rollout.data.messages import (
    Message,
    Turn,
    holds_tools,
    is_sharegpt,
    messages_in_text,
    parse_tools,
    read_turn,
)
from relax_rollout.data.row import Place, Row, type_of
from relax_rollout.media.files import MediaFile

_VERL_LABEL = "reward_model.ground_truth"
# These hold a whole conversation, answer included.
CONVERSATION_KEYS = ("messages", "conversations", "conversation")
_TOOL_KEYS = ("tools", "functions")


class Replies(NamedTuple):
    sides: list[list[Message]]
    """The messages after the prompt: SFT's response, or DPO's chosen and rejected ones."""
    trained_history: int = 0
    """How many messages at the end of the prompt are trained too, where they are the assistant's."""


class Example(NamedTuple):
    """A validated row, before tokenization."""

    place: Place
    prompt: str | list[Message]
    """Messages are in the form that `messages.py` describes."""
    label: Any
    metadata: dict[str, Any] | None
    files: dict[MediaKind, list[MediaFile]]
    tools: list[dict[str, Any]]
    columns: dict[str, Any]
    """The whole row, less its media."""
    stored_label: Any = None
    """The label as the file stores it, which is what the fingerprint covers."""
    converted: bool = False
    """Whether normalizing the row changed its prompt."""
    replies: Replies | None = None


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The keys to read, with None for the default. `setting_prefix` lets a message name the setting to fix."""

    input_key: str | None = None
    label_key: str | None = None
    metadata_key: str | None = None
    setting_prefix: str = ""
    media: MediaColumns = field(default_factory=MediaColumns)
    tool_key: str | None = None
    """An empty name stands for no column."""
    continues: bool = False
    """Whether the model continues a final assistant message. Otherwise that message is the row's answer."""
    alpaca: bool = False
    """Whether the prompt is 'instruction' followed by 'input'."""
    system_key: str | None = None
    """A column with the system message, for a conversation that has none."""

    def with_detected_keys(self, first: Row) -> Self:
        """Fill in the unset keys from the first row's layout: verl's, TRL's, Alpaca's or ShareGPT's."""
        if first.has("prompt") and first.has(_VERL_LABEL):
            # These win over 'input' and 'label', which such a file may have kept from the dataset it was made of.
            return replace(
                self,
                input_key=self.input_key or "prompt",
                label_key=self.label_key or _VERL_LABEL,
                metadata_key=self.metadata_key or ("extra_info" if first.has("extra_info") else None),
            )
        if self.input_key:
            return self
        key = next(filter(first.has, ("input", "prompt", *CONVERSATION_KEYS)), None)
        given = first.get("input")
        is_chat = isinstance(given, list) or (isinstance(given, str) and messages_in_text(given, first.place, "input"))
        if key in ("input", None) and isinstance(first.get("instruction"), str) and not is_chat:
            label_key = self.label_key or ("output" if first.has("output") and not first.has("label") else None)
            return replace(self, input_key="instruction", label_key=label_key, alpaca=True, system_key="system")
        return replace(self, input_key=key, system_key="system" if key in CONVERSATION_KEYS else None)

    def pick(self, row: Row) -> Example:
        row.place.check_nesting(row.columns)
        key = self.input_key or "input"
        given = self._prompt(row, key)
        label, stored_label = self._label(row)
        prompt: str | list[Message]
        if isinstance(given, str):
            media = self.media.read(row, [given])
            prompt, has_own_files = media.missing_markers + given, False
        else:
            turns, answer = self._conversation(row, key, given)
            if label is None:
                label = stored_label = answer
            pieces = [piece for turn in turns for piece in turn.pieces]
            media = self.media.read(row, pieces)
            prompt = _prepend_markers(media.missing_markers, [turn.message for turn in turns])
            has_own_files = any(isinstance(piece, MediaPart) and piece.file for piece in pieces)
        rest = {
            name: prompt if has_own_files and name == key else cell
            for name, cell in row.as_stored.items()
            if name not in media.columns and not holds_bytes(cell)
        }
        tools = self._tools(row)
        converted = _is_converted(row, key, prompt, has_objects=bool(tools) or isinstance(label, dict))
        metadata = self._metadata(row)
        return Example(row.place, prompt, label, metadata, media.files, tools, rest, stored_label, converted)

    def _prompt(self, row: Row, key: str) -> str | list[Any]:
        prompt = row.require(key, f"{self.setting_prefix}input_key")
        if isinstance(prompt, list):
            return prompt
        if not isinstance(prompt, str):
            raise row.place.error(f"the prompt '{key}' must be text or a list of messages, but is {type_of(prompt)}.")
        if self.alpaca:
            if not isinstance(more := row.get("input"), str | None):
                raise row.place.error(f"'input' goes after 'instruction', so it must be text, but is {type_of(more)}.")
            prompt = "\n\n".join(text for text in (prompt, more) if text and text.strip())
        if not prompt.strip():
            raise row.place.error(f"the prompt '{key}' is empty.")
        if messages := messages_in_text(prompt, row.place, key):
            return messages
        return [{"role": "user", "content": prompt}] if _system_message(row, self.system_key) else prompt

    def _conversation(self, row: Row, key: str, values: list[Any]) -> tuple[list[Turn], Any]:
        """The turns that make the prompt, and the answer that followed them, if any."""
        folder, place, answer = self.media.folder, row.place, None
        turns = [read_turn(value, folder, place, f"message {n} of '{key}'") for n, value in enumerate(values, 1)]
        sharegpt = bool(values) and is_sharegpt(parse_if_json(values[0], place))
        is_whole = sharegpt or key.lower() in CONVERSATION_KEYS
        if is_whole and not self.continues and turns and turns[-1].message["role"] == "assistant":
            closing = turns.pop().message
            answer = closing if "tool_calls" in closing else closing["content"] or None
        if not any(turn.message["content"].strip() for turn in turns if turn.message["role"] != "system"):
            raise row.place.error(
                f"the prompt '{key}' is empty: it needs a message with content besides a system message."
            )
        system = _system_message(row, "system" if sharegpt else self.system_key)
        if system and not any(turn.message["role"] == "system" for turn in turns):
            turns.insert(0, Turn({"role": "system", "content": system}, [system]))
        return turns, answer

    def _label(self, row: Row) -> tuple[Any, Any]:
        key = self.label_key or "label"
        label = row.require(key, f"{self.setting_prefix}label_key") if self.label_key else row.get(key)
        if isinstance(label, float) and not math.isfinite(label):
            raise row.place.error(f"the label '{key}' is {label}, which no answer can match.")
        return label, row.get(key, as_stored=True)

    def _tools(self, row: Row) -> list[dict[str, Any]]:
        key = self.tool_key
        if key is None:
            key = next((name for name in _TOOL_KEYS if holds_tools(row.get(name))), None)
        return parse_tools(row.get(key), row.place, key) if key else []

    def _metadata(self, row: Row) -> dict[str, Any] | None:
        key = self.metadata_key or "metadata"
        metadata = parse_if_json(row.get(key), row.place)
        if metadata is None or (isinstance(metadata, str) and metadata.strip() in ("", "null")):
            return None
        if not isinstance(metadata, dict):
            found = "text and not JSON" if isinstance(metadata, str) else type_of(metadata)
            raise row.place.error(f"the metadata '{key}' must be an object, but is {found}.")
        if metadata.get("custom_rm_path") is not None:
            raise row.place.error(
                f"'{key}' sets custom_rm_path. That imports code, so only the config may set it. Remove it."
            )
        if not isinstance(rm_type := metadata.get("rm_type"), str | None):
            raise row.place.error(f"'{key}.rm_type' must be text, but is {type_of(rm_type)}.")
        # An empty one must not hide the source's reward.
        return {name: value for name, value in metadata.items() if value or name not in ("rm_type", "custom_rm_path")}


def _is_converted(row: Row, key: str, prompt: str | list[Message], *, has_objects: bool) -> bool:
    has_calls = isinstance(prompt, list) and any("tool_calls" in message for message in prompt)
    if (has_objects or has_calls) and (row.padded is not None or row.place.location.startswith(HUB)):
        return True  # An Arrow table pads objects with different keys with nulls.
    stored = row.get(key, as_stored=True)
    if isinstance(prompt, str) or not isinstance(stored, list):
        return bool(prompt != stored)
    return len(prompt) != len(stored) or any(
        not isinstance(given, dict) or message != {name: item for name, item in given.items() if item is not None}
        for message, given in zip(prompt, stored, strict=True)
    )


def _system_message(row: Row, key: str | None) -> str | None:
    text = row.get(key) if key else None
    return text if isinstance(text, str) and text.strip() else None


def _prepend_markers(markers: str, messages: list[Message]) -> list[Message]:
    """As in TRL, files that the prompt has no marker for go at the start of the first user message."""
    if not markers:
        return messages
    at = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages) - 1)
    return [*messages[:at], messages[at] | {"content": markers + messages[at]["content"]}, *messages[at + 1 :]]
