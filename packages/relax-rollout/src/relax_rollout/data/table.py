"""One source's prompts, held compactly."""

import hashlib
import json
import pickle
import sys
from array import array
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, overload

from relax_core import MediaKind, Prompt
from relax_rollout.data.config import Source
from relax_rollout.data.encoding import AttachedMedia, EncodedPrompt
from relax_rollout.data.locations import HUB
from relax_rollout.data.row import COLUMNS_KEY, Place


class PromptTable(Sequence[Prompt]):
    """All tokens are packed in one uint32 array. A `Prompt` is built, and its media decoded, only on access."""

    endless = False

    def __init__(self, source: Source) -> None:
        self.source = source
        self.longest = 0
        self.longest_with_response = 0
        """0 unless the rows have responses, for SFT or DPO."""
        self.unusable: dict[str, list[Place]] = {}
        """The rows that were dropped as they teach nothing, by the reason."""
        self.too_long: list[tuple[Place, int]] = []
        """The rows that were dropped, each with its number of tokens."""
        self._tokens = array("I")
        self._offsets = array("Q", [0])
        # Pickling is compact and gives each draw its own copy, so a reward's edits do not reach the next epoch.
        self._values: list[bytes] = []
        self._stored_labels: list[bytes] = []
        self._responses: list[bytes] = []
        self._ids = array("Q")
        self._empty_columns: dict[str, None] = {}
        self._attached: dict[int, AttachedMedia] = {}
        self._tools: dict[int, tuple[Mapping[str, Any], ...]] = {}
        self._reward = source.model_dump(include={"rm_type", "custom_rm_path"}, exclude_none=True)

    def append(self, encoded: EncodedPrompt) -> None:
        if encoded.attached:
            self._attached[len(self)] = encoded.attached
        if encoded.tools:
            self._tools[len(self)] = encoded.tools
        example = encoded.example
        self._tokens.extend(encoded.tokens)
        self._offsets.append(len(self._tokens))
        values = example.place.number, encoded.text, encoded.messages, example.label, example.metadata, example.columns
        self._values.append(pickle.dumps(values))
        if encoded.responses:
            self._responses.append(pickle.dumps(encoded.responses))
            self.longest_with_response = max(self.longest_with_response, encoded.length)
        self._stored_labels.append(pickle.dumps(example.stored_label))
        self._ids.append(_content_hash(encoded))
        self._empty_columns |= dict.fromkeys(example.columns)
        self.longest = max(self.longest, len(encoded.tokens))

    def __len__(self) -> int:
        return len(self._values)

    @overload
    def __getitem__(self, index: int) -> Prompt: ...
    @overload
    def __getitem__(self, index: slice) -> list[Prompt]: ...
    def __getitem__(self, index: int | slice) -> Prompt | list[Prompt]:
        if not isinstance(row := range(len(self))[index], int):
            return [self[each] for each in row]
        prompt, attached = self.row_without_media(row), self._attached.get(row)
        media = attached.decode(prompt) if attached else ()
        responses = pickle.loads(self._responses[row]) if self._responses else ()
        return replace(prompt, media=media, responses=tuple(response.decode(media) for response in responses))

    @property
    def media_kinds(self) -> frozenset[MediaKind]:
        return frozenset(kind for attached in self._attached.values() for kind, _ in attached.items)

    def prompt_id(self, index: int) -> str:
        return f"{self._ids[index]:016x}"

    def without_media(self) -> Iterator[Prompt]:
        return map(self.row_without_media, range(len(self)))

    def row_without_media(self, index: int) -> Prompt:
        number, text, messages, label, metadata, columns = pickle.loads(self._values[index])
        metadata = metadata or {}
        if "rm_type" not in metadata:
            metadata |= self._reward
        metadata |= {"row": number, COLUMNS_KEY: self._empty_columns | columns}
        return Prompt(
            tokens=self._tokens[self._offsets[index] : self._offsets[index + 1]].tolist(),
            id=self.prompt_id(index),
            text=text,
            label=label,
            metadata=metadata,
            source=self.source.name,
            messages=messages,
            tools=deepcopy(self._tools[index]) if index in self._tools else (),
        )

    def digest(self) -> str:
        """A hash of the tokens, labels, media and responses, in order."""
        digest = hashlib.sha256(self._offsets)
        digest.update(self._tokens)
        labels = list(map(pickle.loads, self._stored_labels))
        if self.source.path.startswith(HUB):
            labels = _as_one_type(labels)
        digest.update(json.dumps(labels, sort_keys=True, default=str).encode())
        for attached in self._attached.values():
            digest.update("".join(attached.digests).encode())
        if self._responses:
            digest.update(self._ids)
        return digest.hexdigest()


def _content_hash(encoded: EncodedPrompt) -> int:
    example, digests = encoded.example, encoded.attached.digests if encoded.attached else []
    digest = hashlib.blake2b(array("I", encoded.tokens), digest_size=8)
    digest.update(json.dumps([example.label, example.metadata, digests], default=str).encode())
    for response in encoded.responses:
        digest.update(response.identity())
    return int.from_bytes(digest.digest())


def _as_one_type(labels: list[Any]) -> list[Any]:
    """Stored fingerprints have a dataset's labels as `datasets` types them: 2 is 2.0 in a column that has 2.5."""

    def widened(label: Any) -> Any:
        if isinstance(label, list):
            return list(map(widened, label))
        return float(label) if type(label) is int and abs(label) <= sys.float_info.max else label

    items = (item for label in labels for item in (label if isinstance(label, list) else [label]))
    return widened(labels) if any(isinstance(item, float) for item in items) else labels
