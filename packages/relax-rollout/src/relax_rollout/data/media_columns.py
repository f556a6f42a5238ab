"""Find a row's media files, and their positions in its prompt."""

import os.path
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from relax_core import MediaKind
from relax_rollout.data.cells import parse_if_json
from relax_rollout.data.content_parts import FILE_KEYS, KINDS, MediaPart, Piece, as_text, parse_files
from relax_rollout.data.row import Place, Row
from relax_rollout.media import MediaEncoder
from relax_rollout.media.files import MediaFile

_SUFFIXES: dict[MediaKind, tuple[str, ...]] = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".heic", ".avif", ".svg"),
    "video": (".mp4", ".webm", ".mkv", ".mov", ".avi", ".m4v", ".mpg", ".mpeg"),
    "audio": (".wav", ".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac"),
}
_IMAGE_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")


class RowMedia(NamedTuple):
    files: dict[MediaKind, list[MediaFile]]
    """In the order of the markers."""
    columns: list[str]
    missing_markers: str
    """The markers to prepend to the prompt, for files that it has no marker for."""


@dataclass(frozen=True, kw_only=True)
class MediaColumns:
    keys: Mapping[MediaKind, str] = field(default_factory=dict)
    """For a kind that has none, the default names are looked for in each row. An empty name stands for no column."""
    folder: Path = Path()
    encoder: MediaEncoder | None = None
    """None for a text model."""

    @property
    def _supported(self) -> Collection[MediaKind]:
        return self.encoder.kinds if self.encoder else ()

    def read(self, row: Row, pieces: Sequence[Piece]) -> RowMedia:
        """`pieces` are those of all the prompt's messages."""
        text = as_text(pieces)
        files: dict[MediaKind, list[MediaFile]] = {}
        columns, lacking = [], ""
        for kind in KINDS:
            marked = f"<{kind}>" in text
            key = self._key(row, kind, marked)
            if key:
                columns.append(key)
                files[kind] = parse_files(row.get(key), self.folder, row.place, key)
            if any(isinstance(piece, MediaPart) and piece.kind == kind for piece in pieces):
                files[kind] = _merged(pieces, kind, files.get(kind, []), row.place)
            if not files.get(kind):
                continue
            if kind not in self._supported:
                fix = f" To leave the column '{key}' out, set {_setting(kind, '')}." if key else ""
                raise row.place.error(f"the row has {kind} files, but the model takes no {kind}.{fix}")
            if self.encoder and not marked and kind not in self.encoder.kinds_in(text):
                lacking += f"<{kind}>" * len(files[kind])
        if "image" not in self.keys and "image" in self._supported and not any(files.values()):
            self._refuse_unread_images(row)
        return RowMedia(files, columns, lacking)

    def _key(self, row: Row, kind: MediaKind, marked: bool) -> str | None:
        if (key := self.keys.get(kind)) is None:
            # If the user named any column, the kinds that the model cannot read were left out on purpose.
            return self._default_key(row, kind, marked) if kind in self._supported or not self.keys else None
        if key and not row.has(key) and self._default_key(row, kind, marked):
            row.require(key, "multimodal_keys")
        return key

    def _default_key(self, row: Row, kind: MediaKind, marked: bool) -> str | None:
        """The column under TRL's or verl's name, unless it holds something else, such as a Docker image name."""
        names = [name for name in (f"{kind}s", kind) if self._is_media(_first(row, name), kind, marked)]
        if len(names) > 1:
            several, one = (parse_files(row.get(name), self.folder, row.place, name) for name in names)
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
        is_link = "://" in text and kind in self._supported
        has_suffix = text.partition("?")[0].lower().endswith(_SUFFIXES[kind])
        return marked or is_link or has_suffix or text.startswith("data:") or self._is_file(text)

    def _is_file(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)  # noqa: PTH113 - Path.is_file raises on a name that is too long.

    def _refuse_unread_images(self, row: Row) -> None:
        for name in row.columns:
            value = _first(row, name)
            is_path = isinstance(value, str) and value.lower().endswith(_SUFFIXES["image"]) and self._is_file(value)
            if is_path or (isinstance(value, bytes) and value.startswith(_IMAGE_SIGNATURES)):
                raise row.place.error(
                    f"the column '{name}' has images, which the model would not see. Show them with "
                    f"{_setting('image', name)}, or leave them out with {_setting('image', '')}."
                )


def _setting(kind: MediaKind, column: str) -> str:
    return f"""--multimodal-keys '{{"{kind}": "{column}"}}'"""


def _first(row: Row, key: str) -> Any:
    """The path or bytes of the cell's first file, if it has files."""
    cell = parse_if_json(row.get(key), row.place)
    if isinstance(cell, list):
        cell = next((item for item in cell if item is not None), None)
    while isinstance(cell, dict):
        cell = next(filter(None, map(cell.get, FILE_KEYS)), None)
    return cell


def _merged(pieces: Sequence[Piece], kind: MediaKind, in_column: list[MediaFile], place: Place) -> list[MediaFile]:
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
