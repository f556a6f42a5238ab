"""The record of which files in a folder its run wrote. Only those are ever replaced or removed."""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

from runkit.atomic import write_atomically
from runkit.errors import UsageError
from runkit.json_lines import read_lines, to_lines

MANIFEST = ".runkit-manifest.jsonl"
FORMAT_VERSION = 2
"""The version of the run folder as a whole."""
# A checkpoint may be committed on one thread while another records a step's files.
_LOCK = threading.RLock()


@dataclass
class Manifest:
    """An append-only log. A name is recorded before its file is written, so a kill leaves no file unaccounted for.

    Names are relative to the folder. One that ends in `/` is a run folder inside it, with a manifest of its own.
    """

    folder: Path
    names: set[str] = field(default_factory=set)
    started: bool = False
    """Whether the run got as far as storing its settings. Before that, it has nothing to lose."""
    saved: bool = False
    """Whether the run has ever completed a checkpoint."""
    _is_stored: bool = False

    @classmethod
    def read(cls, folder: Path) -> Self:
        manifest, file = cls(folder), folder / MANIFEST
        try:
            header, *entries = read_lines(file)
            if (version := header["format_version"]) <= FORMAT_VERSION:
                for entry in entries:
                    manifest._apply(entry)
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{file} is damaged. Delete it, and the run's files are recognised by content") from None
        if version > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {version}, newer than this release's {FORMAT_VERSION}; upgrade")
        return manifest

    def within(self, directory: str) -> list[str]:
        with _LOCK:
            return sorted(name for name in self.names if name.startswith(f"{directory}/"))

    def is_foreign(self, name: str) -> bool:
        """Whether something is there that the run did not write."""
        return name not in self.names and os.path.lexists(self.folder / name)

    def claim(self, *names: str) -> None:
        """Record these files as the run's own. Call it before writing them."""
        if new := [name for name in names if name not in self.names]:
            for name in filter(self.is_foreign, new):
                raise in_the_way(self.folder / name)
            self.record(wrote=new)

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of these files that the run wrote, and the directories that this leaves empty."""
        if not (ours := [name for name in names if name in self.names]):
            return
        for name in ours:
            (self.folder / name).unlink(missing_ok=True)
        self.record(removed=ours)
        for directory in sorted({parent for name in ours for parent in Path(name).parents[:-1]}, reverse=True):
            with suppress(OSError):  # It holds other files, or is a link.
                (self.folder / directory).rmdir()

    def record(self, **entry: Any) -> None:
        """`wrote` and `removed` list names. `started` and `saved` set those attributes."""
        with _LOCK:
            if not self._is_stored:
                self.store()
            with (self.folder / MANIFEST).open("ab") as file:
                self._is_stored = False  # If this write fails, it may leave an incomplete line.
                file.write(to_lines([entry]).encode("utf-8", "backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
            self._is_stored = True
            self._apply(entry)

    def store(self) -> None:
        """Rewrite the log as a single entry."""
        with _LOCK:
            entry = {"wrote": sorted(self.names), "started": self.started, "saved": self.saved}
            write_atomically(self.folder / MANIFEST, to_lines([{"format_version": FORMAT_VERSION}, entry]))
            self._is_stored = True

    def _apply(self, entry: dict[str, Any]) -> None:
        if entry.keys() - {"wrote", "removed", "started", "saved"} or not all(map(is_inside, entry.get("wrote", ()))):
            raise ValueError(f"not an entry of a manifest: {entry}")
        self.names.update(entry.get("wrote", ()))
        self.names.difference_update(entry.get("removed", ()))
        self.started, self.saved = entry.get("started", self.started), entry.get("saved", self.saved)


def is_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def in_the_way(path: Path) -> UsageError:
    return UsageError(
        f"{path} was not written by a run in this folder, and this one would replace it. "
        "Move it away, or choose another --save"
    )
