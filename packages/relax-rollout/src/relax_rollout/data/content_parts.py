"""A row's media: files in a cell, content parts as in transformers and OpenAI's API, and markers such as <image>."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args

from relax_core import InputError, MediaKind, suggest
from relax_rollout.data.cells import parse_json
from relax_rollout.data.row import Place, type_of
from relax_rollout.media.files import MediaFile, resolve_file

KINDS: tuple[MediaKind, ...] = get_args(MediaKind)
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES: dict[str, MediaKind] = {name: kind for kind in KINDS for name in (kind, f"{kind}_url", f"input_{kind}")}
_TYPES = (*_TEXT_TYPES, *_MEDIA_TYPES)
_STRUCTURE_OPENINGS = ('["', "['", "[]", "[ ", "[{", "[\n", '{"', "{'")
# `datasets` stores a file under the first two, verl under its kind, and chat APIs as a URL.
FILE_KEYS = ("bytes", "path", "image", "video", "audio", "url", "image_url", "video_url", "audio_url")


class MediaPart(NamedTuple):
    kind: MediaKind
    file: MediaFile | None
    """None for a part that stands for a file in the row's media column."""
    position: int | None = None
    """Which of that column's files, if the part says."""


Piece = str | MediaPart


def is_part(value: Any) -> bool:
    return isinstance(value, dict) and _part_type(value) in _TYPES


def as_text(pieces: Sequence[Piece]) -> str:
    """Join the pieces, with a marker for each media part. Like chat templates, it puts nothing between them."""
    return "".join(piece if isinstance(piece, str) else f"<{piece.kind}>" for piece in pieces)


def as_parts(content: str, kinds: Sequence[MediaKind]) -> list[dict[str, str]]:
    """A message's text as content parts, with `{"type": "image"}` for each <image>. Other kinds' markers stay text."""
    pieces = re.split(f"<({'|'.join(kinds)})>", content) if kinds else [content]
    return [
        {"type": piece} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(pieces)
        if piece or not content
    ]


def _part_type(part: dict[str, Any]) -> Any:
    """Qwen's files leave the type out."""
    return part.get("type") or next((name for name in _TYPES if part.get(name) is not None), None)


def parse_part(part: Any, folder: Path, place: Place, name: str) -> Piece:
    if isinstance(part, str):
        return part
    if not isinstance(part, dict):
        raise place.error(f"{name} must be an object with 'type', but is {type_of(part)}.")
    if (kind := _part_type(part)) not in _TYPES:
        raise place.error(f"{name} has the unknown type '{kind}'. {suggest(str(kind), _TYPES)}")
    if kind in _TEXT_TYPES:
        if not isinstance(text := part.get("text"), str):
            raise place.error(f"'text' in {name} must be text, but is {type_of(text)}.")
        return text
    files = parse_files(_payload(part), folder, place, name)
    if len(files) > 1:
        raise place.error(f"{name} has {len(files)} files. Give each a part of its own.")
    position = part.get("index")
    return MediaPart(_MEDIA_TYPES[kind], files[0] if files else None, position if type(position) is int else None)


def _payload(part: dict[str, Any]) -> Any:
    if encoded := part.get("base64"):
        return encoded if str(encoded).startswith("data:") else f"data:;base64,{encoded}"
    value = next(filter(None, map(part.get, (*FILE_KEYS, "input_audio", "source"))), None)
    if isinstance(value, dict) and value.get("data"):
        return f"data:;base64,{value['data']}"
    return value


def parse_files(cell: Any, folder: Path, place: Place, key: str) -> list[MediaFile]:
    """Paths are relative to `folder`. An empty cell has no files."""
    if isinstance(cell, str) and cell.lstrip().startswith(_STRUCTURE_OPENINGS):
        cell = parse_json(cell, place, f"'{key}'")
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return []
    with place.in_errors(f"in '{key}', "):
        return [_file(value, folder) for value in (cell if isinstance(cell, list) else [cell])]


def holds_bytes(cell: Any) -> bool:
    """Whether a cell has the content of files, in any of the forms that `parse_files` reads."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    return isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes)


def _file(value: Any, folder: Path) -> MediaFile:
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, FILE_KEYS)), value)
    if isinstance(value, dict):
        value = value.get("url", value)
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return resolve_file(value.strip(), folder)
    raise InputError(f"each file must be a path, bytes, a data: URI or {{bytes, path}}, but one is {type_of(value)}.")
