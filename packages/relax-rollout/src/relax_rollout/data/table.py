"""One source's prompts, held compactly."""

import hashlib
import json
from array import array
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from relax_core.sample import Prompt
from relax_rollout.data.config import Source
from relax_rollout.data.encoding import Encoded


class PromptTable:
    """Tokens lie end to end at four bytes each. A `Prompt` is built only when it is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.longest = 0
        self._tokens = array("I")
        self._offsets = array("Q", [0])
        self._row_numbers = array("Q")
        self._texts: list[str] = []
        self._labels: list[Any] = []
        self._metadata: list[dict[str, Any] | None] = []
        self._reward = source.model_dump(include={"rm_type", "custom_rm_path"}, exclude_none=True)

    def append(self, encoded: Encoded) -> None:
        self._tokens.extend(encoded.tokens)
        self._offsets.append(len(self._tokens))
        self._row_numbers.append(encoded.example.place.number)
        self._texts.append(encoded.text)
        self._labels.append(encoded.example.label)
        self._metadata.append(encoded.example.metadata)
        self.longest = max(self.longest, len(encoded.tokens))

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.prompt, range(len(self)))

    def prompt(self, index: int) -> Prompt:
        # Copies, so that a reward which edits its label or metadata does not change the next epoch.
        metadata = deepcopy(self._metadata[index]) or {}
        if "rm_type" not in metadata:
            metadata |= self._reward
        metadata["row"] = self._row_numbers[index]
        return Prompt(
            tokens=self._tokens[self._offsets[index] : self._offsets[index + 1]].tolist(),
            text=self._texts[index],
            label=deepcopy(self._labels[index]),
            metadata=metadata,
            source=self.source.name,
        )

    def digest(self) -> str:
        """A hash of the tokens and labels, in order."""
        digest = hashlib.sha256(self._offsets)
        digest.update(self._tokens)
        digest.update(json.dumps(self._labels, sort_keys=True, default=str).encode())
        return digest.hexdigest()
