"""Rows of JSON Lines and JSON files."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from relax_core import InputError
from relax_rollout import limits
from relax_rollout.data.row import Place, Row, WrittenNumber, first_repeated, type_of
from relax_rollout.data.text_lines import BLANK, Lines

_CONTEXT = 200
_EVERYTHING = re.compile(".*", re.DOTALL)
# Patterns for the text around an error, in which NUL marks where the parser stopped.
_CAUSES = {
    r"\0```": "Remove the code fence.",
    r"\0(//|/\*|#)": "JSON has no comments.",
    r",\s*\0[]}]|\0,\s*[]}]": "Remove the comma after the last item.",
    r"\b0\0\d|\d,\0\d": 'Put a number such as 007 or 1,000 in quotes: "007".',
    r"\0['\u201c]": "JSON needs straight double quotes.",
}


def read_jsonl(path: Path, location: str) -> Iterator[Row]:
    with closing(Lines(path, location, limits.MAX_ROW_BYTES)) as lines:
        for place, line in lines:
            place.check_size(len(line.encode()))
            if line.isspace():
                lines.skip(BLANK)
                continue
            try:
                value = JSON.decode(line.rstrip("\n"))
            except json.JSONDecodeError as error:
                rule = "Each line must be one whole object; an array of objects goes in a .json file."
                raise _broken(place, error, rule) from None
            except (ValueError, RecursionError) as error:
                raise place.error(f"broken JSON ({_reason(error)}).") from None
            yield _row(place, value)


def read_json(path: Path, location: str) -> Iterator[Row]:
    if path.stat().st_size > limits.MAX_JSON_FILE_BYTES:
        problem = limits.too_large("the file", limits.MAX_JSON_FILE_BYTES)
        raise InputError(f"{location}: {problem} for .json. Save it as .jsonl or .parquet, which have none.")
    with closing(Lines(path, location, limits.MAX_JSON_FILE_BYTES)) as lines:
        text = "".join(lines.take_while(_EVERYTHING))
    if not text or text.isspace():
        return
    start = Place(location, "line", 1)
    try:
        values = JSON.decode(text)
    except json.JSONDecodeError as error:
        rule = "A file with one object a line must be named .jsonl." if error.msg == "Extra data" else ""
        raise _broken(Place(location, "line", error.lineno), error, rule) from None
    except (ValueError, RecursionError) as error:
        raise start.error(f"broken JSON in the value that starts here ({_reason(error)}).") from None
    if not isinstance(values, list):
        raise start.error(f"a .json file must hold an array of objects, but this one holds {type_of(values)}.")
    may_hold_large_row = path.stat().st_size > limits.MAX_ROW_BYTES
    for number, value in enumerate(values, start=1):
        place = Place(location, "row", number)
        if may_hold_large_row:
            place.check_size(len(json.dumps(value, ensure_ascii=False).encode(errors="replace")))
        yield _row(place, value)


def _broken(place: Place, error: json.JSONDecodeError, otherwise: str) -> InputError:
    around = f"{error.doc[max(0, error.pos - _CONTEXT) : error.pos]}\0{error.doc[error.pos : error.pos + _CONTEXT]}"
    fix = next((fix for pattern, fix in _CAUSES.items() if re.search(pattern, around)), otherwise)
    return place.error(f"broken JSON ({error.msg}: column {error.colno}). {fix}".rstrip())


def _reason(error: Exception) -> str:
    too_deep = f"it is nested deeper than the limit of {limits.MAX_ROW_NESTING} levels"
    return too_deep if isinstance(error, RecursionError) else str(error)


def _object_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"the key '{first_repeated(key for key, _ in pairs)}' appears twice in one object")
    return members


def _float_as_written(text: str) -> float:
    number = float(text)
    return number if repr(number) == text else WrittenNumber(text)


JSON = json.JSONDecoder(object_pairs_hook=_object_of_unique_keys, parse_float=_float_as_written)


def _row(place: Place, value: Any) -> Row:
    if not isinstance(value, dict):
        raise place.error(f'a row must be an object such as {{"input": ...}}, but this one is {type_of(value)}.')
    return Row(place, value)
