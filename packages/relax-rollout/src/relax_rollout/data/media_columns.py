"""Finds a row's media files, and their places in its prompt."""

import os.path
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from relax_core import MediaKind
from relax_rollout.data.attachments import FILE_KEYS, File, files_in
from relax_rollout.data.cells import spelled_in
from relax_rollout.data.content_parts import MediaPart, Piece, as_text
from relax_rollout.data.row import Place, Row
from relax_rollout.media import MediaEncoder
from relax_rollout.media.markers import KINDS

_SUFFIXES: dict[MediaKind, tuple[str, ...]] = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".heic", ".avif", ".svg"),
    "video": (".mp4", ".webm", ".mkv", ".mov", ".avi", ".m4v", ".mpg", ".mpeg"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac"),
}
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")


class RowMedia(NamedTuple):
    files: dict[MediaKind, list[File]]
    """In the order of the markers."""
    columns: list[str]
    """Those that the files came from."""
    lacking_markers: str
    """The markers to put before the prompt, for files whose place it does not give."""


@dataclass(frozen=True, kw_only=True)
class MediaColumns:
    keys: Mapping[MediaKind, str] = field(default_factory=dict)
    """For a kind that has none, the usual names are looked for in each row. An empty name stands for no column."""
    folder: Path = Path()
    """Where relative paths start."""
    encoder: MediaEncoder | None = None
    """None for a text model."""

    def read(self, row: Row, pieces: Sequence[Piece]) -> RowMedia:
        """`pieces` are those of all the prompt's messages."""
        text = as_text(list(pieces))
        files: dict[MediaKind, list[File]] = {}
        columns, lacking = [], ""
        for kind in KINDS:
            marked = f"<{kind}>" in text
            key = self._key(row, kind, marked)
            if key:
                columns.append(key)
                files[kind] = files_in(row.get(key), self.folder, row.place, key)
            if any(isinstance(piece, MediaPart) and piece.kind == kind for piece in pieces):
                files[kind] = _merged(pieces, kind, files.get(kind, []), row.place)
            if not files.get(kind):
                continue
            if kind not in self._takes:
                fix = f" To leave the column '{key}' out, set {_setting(kind, '')}." if key else ""
                raise row.place.error(f"the row has {kind} files, but the model takes no {kind}.{fix}")
            if self.encoder and not marked and kind not in self.encoder.kinds_in(text):
                lacking += f"<{kind}>" * len(files[kind])
        if "image" not in self.keys and "image" in self._takes and not any(files.values()):
            self._refuse_unread_pictures(row)
        return RowMedia(files, columns, lacking)

    @property
    def _takes(self) -> Collection[MediaKind]:
        return self.encoder.kinds if self.encoder else ()

    def _key(self, row: Row, kind: MediaKind, marked: bool) -> str | None:
        if (key := self.keys.get(kind)) is None:
            # Whoever named the columns to read has left out those that the model cannot read.
            return self._usual(row, kind, marked) if kind in self._takes or not self.keys else None
        if key and not row.has(key) and self._usual(row, kind, marked):
            raise row.lacks(key, "multimodal_keys")
        return key

    def _usual(self, row: Row, kind: MediaKind, marked: bool) -> str | None:
        """The column under TRL's or verl's name, unless it holds something else, such as a container's image."""
        names = [name for name in (f"{kind}s", kind) if self._is_media(_first(row, name), kind, marked)]
        if len(names) > 1:
            several, one = (files_in(row.get(name), self.folder, row.place, name) for name in names)
            if not set(one) <= set(several):
                raise row.place.error(
                    f"both '{kind}s' and '{kind}' have files. Name the one to read with {_setting(kind, 'COLUMN')}."
                )
        return names[0] if names else None

    def _is_media(self, value: Any, kind: MediaKind, marked: bool) -> bool:
        if not isinstance(value, str):
            return isinstance(value, bytes) or (marked and value is not None)
        if not (text := value.strip()):
            return False
        is_link = "://" in text and kind in self._takes
        has_suffix = text.partition("?")[0].lower().endswith(_SUFFIXES[kind])
        return marked or is_link or has_suffix or text.startswith("data:") or self._is_file(text)

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)  # noqa: PTH113 - Path.is_file raises on a name that is too long.

    def _refuse_unread_pictures(self, row: Row) -> None:
        for name in row.columns:
            value = _first(row, name)
            is_path = isinstance(value, str) and value.lower().endswith(_SUFFIXES["image"]) and self._is_file(value)
            if is_path or (isinstance(value, bytes) and value.startswith(_IMAGE_SIGNATURES)):
                raise row.place.error(
                    f"the column '{name}' has pictures, which the model would not see. Show them with "
                    f"{_setting('image', name)}, or leave them out with {_setting('image', '')}."
                )


def _setting(kind: MediaKind, column: str) -> str:
    return f"""--multimodal-keys '{{"{kind}": "{column}"}}'"""


def _first(row: Row, key: str) -> Any:
    """What stands for the first file, if the cell has files."""
    cell = spelled_in(row.get(key), row.place)
    if isinstance(cell, list):
        cell = next((item for item in cell if item is not None), None)
    while isinstance(cell, dict):
        cell = next(filter(None, map(cell.get, FILE_KEYS)), None)
    return cell


def _merged(pieces: Sequence[Piece], kind: MediaKind, in_column: list[File], place: Place) -> list[File]:
    """The parts' own files, with the column's for markers and for parts that have none."""
    parts: list[MediaPart] = []
    for piece in pieces:
        if isinstance(piece, str):
            parts += [MediaPart(kind, None)] * piece.count(f"<{kind}>")
        elif piece.kind == kind:
            parts.append(piece)
    own = [part.file for part in parts if part.file is not None]
    unfilled = [part for part in parts if part.file is None]
    if not unfilled and in_column in ([], own):
        return own
    if len(unfilled) != len(in_column):
        raise place.error(
            f"the prompt has {len(unfilled)} {kind} part(s) or marker(s) without a file, but the row has "
            f"{len(in_column)} {kind} file(s) in the column '{kind}s', '{kind}' or the one that multimodal_keys names."
        )
    positions = [turn if part.position is None else part.position for turn, part in enumerate(unfilled)]
    if sorted(positions) != list(range(len(in_column))):
        raise place.error(f"the {kind} parts have the indices {positions}, which must name each file once, from 0.")
    unused = (in_column[position] for position in positions)
    return [next(unused) if part.file is None else part.file for part in parts]
