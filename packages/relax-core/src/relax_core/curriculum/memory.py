"""What a prompt sampler remembers: its working copy, each step's changes, and the copy that is committed."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from uuid import uuid4

from relax_core.errors import InputError

FORMAT_VERSION = 1
_FILE = "prompt_sampler.json"

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class MemoryUpdate:
    """The entries that one step changed."""

    sampler: str
    entries: dict[str, Numbers]
    revision: str


class SamplerMemory(Mapping[str, Numbers]):
    """Tuples of numbers by name. They cannot change in place, so every change is an assignment, which is noted."""

    def __init__(self, entries: Mapping[str, Numbers] | None = None) -> None:
        self._entries = dict(entries or {})
        self.changes: dict[str, Numbers] = {}

    def __getitem__(self, key: str) -> Numbers:
        return self._entries[key]

    def __setitem__(self, key: str, numbers: Iterable[float]) -> None:
        if not isinstance(key, str) or isinstance(numbers, str) or not isinstance(numbers, Iterable):
            raise TypeError(f"memory takes a string as key and a tuple of numbers, not {key!r} and {numbers!r}")
        self._entries[key] = self.changes[key] = tuple(map(float, numbers))

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@dataclass
class CommittedMemory:
    """The Controller's copy, as of the last step that was trained. It is saved and loaded with the weights."""

    samplers: dict[str, dict[str, Numbers]] = field(default_factory=dict)
    """By the name of the sampler's class, so that a run can change its sampler."""
    revision: str = ""
    """Equal revisions mean equal entries. It is not stored."""

    def commit(self, update: MemoryUpdate | None) -> None:
        if update:
            self.samplers.setdefault(update.sampler, {}).update(update.entries)
            self.revision = update.revision

    def save(self, directory: Path) -> None:
        if self.samplers:
            (directory / _FILE).write_text(json.dumps({"format_version": FORMAT_VERSION, "samplers": self.samplers}))

    @classmethod
    def load(cls, directory: Path | None) -> Self:
        if directory is None or not (file := directory / _FILE).exists():
            return cls()
        try:
            saved = json.loads(file.read_bytes())
            if (version := saved["format_version"]) <= FORMAT_VERSION:
                stored = saved["samplers"].items()
                return cls({name: {key: tuple(own[key]) for key in own} for name, own in stored}, uuid4().hex)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from None
        raise InputError(f"{file} has format {version}, which needs a newer relax-core.")
