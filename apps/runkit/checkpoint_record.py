"""A checkpoint's `state.json`: the run's state, each file's size and checksum, and a checksum of its own."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter
from xxhash import xxh3_128

from runkit.errors import UsageError
from runkit.manifest import is_inside

STATE = "state.json"
FORMAT_VERSION = 2
_KEYS = {1: {"format_version", "step", "state", "files"}}
_KEYS[2] = _KEYS[1] | {"checksums", "checksum"}


class DamagedError(UsageError):
    """A file of a checkpoint is not as it was saved."""


@dataclass(frozen=True)
class CheckpointRecord:
    step: int
    state: dict[str, Any]
    files: dict[str, int]
    """The size of each."""
    checksums: dict[str, str] | None = None
    """XXH3-128 of each. Format 1 has none."""

    @classmethod
    def write(cls, directory: Path, step: int, state: Mapping[str, Any]) -> Self:
        """Record the files that `directory` holds, in a `state.json` beside them."""
        files = sorted(path for path in directory.rglob("*") if path.is_file())
        sizes = {file.relative_to(directory).as_posix(): file.stat().st_size for file in files}
        record = cls(step, dict(state), sizes, _checksums(directory, sizes))
        # Round-trip through JSON, so that the checksum is of what a reader will see.
        stored = json.loads(json.dumps({"format_version": FORMAT_VERSION, **vars(record)}))
        with (directory / STATE).open("x", encoding="utf-8") as file:
            json.dump(stored | {"checksum": _checksum_of(stored)}, file)
        return record

    @classmethod
    def read(cls, directory: Path) -> Self:
        file = directory / STATE
        try:
            stored = json.loads(file.read_bytes())
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                record = TypeAdapter(cls).validate_python(stored)
                is_whole = stored.keys() == _KEYS[version] and all(map(is_inside, record.files))
                if not is_whole or (version > 1 and stored.pop("checksum") != _checksum_of(stored)):
                    raise ValueError
                return record
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, KeyError, TypeError):
            raise DamagedError(f"{file} is missing, truncated or damaged") from None
        raise UsageError(f"{file} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")

    def verify(self, directory: Path) -> None:
        for name, size in self.files.items():
            if not (file := directory / name).is_file():
                raise DamagedError(f"{file} is missing from the checkpoint, whose {STATE} lists it")
            if (found := file.stat().st_size) != size:
                raise DamagedError(f"{file} is truncated or changed: {found} bytes, but {size} were saved, by {STATE}")
        if self.checksums:
            for name, checksum in _checksums(directory, self.checksums).items():
                if checksum != self.checksums[name]:
                    raise DamagedError(f"{directory / name} is damaged, as its checksum does not match")


def _checksums(directory: Path, names: Iterable[str]) -> dict[str, str]:
    def checksum(name: str) -> tuple[str, str]:
        digest: Any = xxh3_128()
        with (directory / name).open("rb") as file:
            return name, hashlib.file_digest(file, lambda: digest).hexdigest()

    # Reading and hashing both release the GIL, so shards are read in parallel.
    with ThreadPoolExecutor(max_workers=8) as threads:
        return dict(threads.map(checksum, names))


def _checksum_of(stored: Mapping[str, Any]) -> str:
    return xxh3_128(json.dumps(stored, sort_keys=True).encode()).hexdigest()
