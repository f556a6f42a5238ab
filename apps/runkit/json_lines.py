"""JSON Lines files, with null for NaN and infinity."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from runkit.errors import UsageError

# JSON allows these bare, but `str.splitlines` and many editors break a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def to_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(
        json.dumps(_strict(row), ensure_ascii=False, default=str).translate(_LINE_BREAKS) + "\n" for row in rows
    )


def _strict(value: object) -> object:
    if isinstance(value, Mapping):
        return {str(key): _strict(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The rows of a file. A last line without its newline is incomplete, and is left out."""
    rows = []
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.endswith(b"\n") and line.strip():
                try:
                    row = json.loads(line.decode("utf-8"))
                except ValueError:
                    row = None
                if not isinstance(row, dict):
                    raise UsageError(f"{path}, line {number}: not a JSON object; repair or delete the line")
                rows.append(row)
    return rows
