"""A row's media files and tool schemas, as its cells give them."""

import json
from pathlib import Path
from typing import Any

from relax_core.errors import InputError
from relax_rollout.data.row import Place, describe
from relax_rollout.media.files import located

File = bytes | Path

# `datasets` stores a file under the first two, and verl also under its kind.
_FILE_KEYS = ("bytes", "path", "image", "video")


def files_in(cell: Any, folder: Path, place: Place, key: str) -> list[File]:
    """Relative paths count from `folder`. An empty cell has no files."""
    if isinstance(cell, str) and cell.lstrip().startswith(('["', "['", "[]", "[ ")):
        cell = _from_json(cell, place, key)
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return []
    try:
        return [_file(value, folder) for value in (cell if isinstance(cell, list) else [cell])]
    except InputError as error:
        raise place.error(f"in '{key}', {error}") from None


def tools_in(cell: Any, place: Place, key: str) -> list[dict[str, Any]]:
    if isinstance(cell, str):
        cell = _from_json(cell, place, key) if cell.strip() else None
    elif place.unit == "row":
        cell = _without_nulls(cell)
    if not isinstance(cell, list | None):
        raise place.error(f"the tools '{key}' must be a list of JSON schemas, but are {describe(cell)}.")
    place.check_nesting(cell or [])
    for number, tool in enumerate(cell or (), start=1):
        if not tool_name(tool):
            raise place.error(f"tool {number} of '{key}' must be an object with 'function.name' or 'name'.")
    return cell or []


def holds_bytes(cell: Any) -> bool:
    """Whether a cell has the content of files, in any of the forms that `files_in` reads."""
    if isinstance(cell, list) and cell:
        cell = cell[0]
    return isinstance(cell.get("bytes") if isinstance(cell, dict) else cell, bytes)


def tool_name(tool: Any) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def _file(value: Any, folder: Path) -> File:
    if isinstance(value, dict):
        value = next(filter(None, map(value.get, _FILE_KEYS)), value)
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return located(value.strip(), folder)
    raise InputError(f"each file must be a path, bytes, a data: URI or {{bytes, path}}, but one is {describe(value)}.")


def _from_json(text: str, place: Place, key: str) -> Any:
    """A CSV cell can hold a list only as JSON text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise place.error(f"'{key}' is text that should be a JSON list, but is broken ({error}).") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every schema the parameters of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
