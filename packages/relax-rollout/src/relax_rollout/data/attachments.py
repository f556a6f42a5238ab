"""Parse the cells that hold a row's media files and tool schemas."""

import re
from pathlib import Path
from typing import Any

from relax_core import InputError
from relax_rollout.data.cells import parse_if_json, parse_json
from relax_rollout.data.row import Place, type_of
from relax_rollout.media.files import MediaFile, resolve_file

_STRUCTURE_OPENINGS = ('["', "['", "[]", "[ ", "[{", "[\n", '{"', "{'")
_OBJECT_OPENING = re.compile(r"""\s*(\[\s*["']?)?\{\s*\\?["']""")
_NESTED = ("function", "parameters", "properties", "items")
_LITERAL = ("default", "const", "enum", "examples")

# `datasets` stores a file under the first two, verl under its kind, and chat APIs as a URL.
FILE_KEYS = ("bytes", "path", "image", "video", "audio", "url", "image_url", "video_url", "audio_url")


def parse_files(cell: Any, folder: Path, place: Place, key: str) -> list[MediaFile]:
    """Paths are relative to `folder`. An empty cell has no files."""
    if isinstance(cell, str) and cell.lstrip().startswith(_STRUCTURE_OPENINGS):
        cell = parse_json(cell, place, f"'{key}'")
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return []
    with place.in_errors(f"in '{key}', "):
        return [_file(value, folder) for value in (cell if isinstance(cell, list) else [cell])]


def parse_tools(cell: Any, place: Place, key: str) -> list[dict[str, Any]]:
    if isinstance(cell, str):
        cell = parse_json(cell, place, f"'{key}'") if cell.strip() else None
    if not isinstance(cell, list | None):
        raise place.error(f"the tools '{key}' must be a list of JSON schemas, but are {type_of(cell)}.")
    tools = [parse_if_json(tool, place) for tool in cell or ()]
    for number, tool in enumerate(tools, start=1):
        if not tool_name(tool):
            raise place.error(f"tool {number} of '{key}' must be an object with 'function.name' or 'name'.")
    return [_schema(tool, place) for tool in tools]


def holds_tools(cell: Any) -> bool:
    """Whether a cell that no setting named is meant as tool schemas, and is not, say, a list of names."""
    first = cell[0] if isinstance(cell, list) and cell else cell
    if isinstance(first, str):
        return bool(_OBJECT_OPENING.match(first))
    return isinstance(first, dict)


def holds_bytes(cell: Any) -> bool:
    """Whether a cell has the content of files, in any of the forms that `parse_files` reads."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    return isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes)


def tool_name(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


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


def _schema(value: Any, place: Place) -> Any:
    """Undo what storing a schema in an Arrow table does to it, which files exported from a table keep.

    Nested objects may be JSON text, and the parameters of all the other tools may be listed, as nulls.
    """
    if isinstance(value, list):
        return [_schema(item, place) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: parse_if_json(item, place) if key in _NESTED else item for key, item in value.items()}
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {key: parse_if_json(own, place) for key, own in properties.items() if own is not None}
    return {key: item if key in _LITERAL else _schema(item, place) for key, item in schema.items()}
