"""Rows of JSON Lines, JSON and CSV files."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relax_rollout.data.row import MAX_ROW_BYTES, Place, Row, describe

# Bytes that are not UTF-8 decode to these surrogates. NUL is what UTF-16 leaves between letters.
_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")


def read_jsonl(path: Path, location: str) -> Iterator[Row]:
    for place, line in _lines(path, location, limit=MAX_ROW_BYTES + 1):
        place.check_size(len(line.encode()))
        if line.isspace():
            continue
        try:
            value = _JSON.decode(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            raise place.error(
                f"broken JSON ({error.msg}: column {error.colno}). Each line must be one whole object; "
                "an array of objects goes in a .json file."
            ) from None
        except (ValueError, RecursionError) as error:
            raise place.error(f"broken JSON ({error}).") from None
        yield _json_row(place, value)


def read_json(path: Path, location: str) -> Iterator[Row]:
    text = "".join(line for _, line in _lines(path, location))
    if not text or text.isspace():
        return
    start = Place(location, "line", 1)
    try:
        values = _JSON.decode(text)
    except json.JSONDecodeError as error:
        hint = " A file with one object a line must be named .jsonl." if error.msg == "Extra data" else ""
        place = Place(location, "line", error.lineno)
        raise place.error(f"broken JSON ({error.msg}: column {error.colno}).{hint}") from None
    except (ValueError, RecursionError) as error:
        raise start.error(f"broken JSON in the value that starts here ({error}).") from None
    if not isinstance(values, list):
        raise start.error(f"a .json file must hold an array of objects, but this one holds {describe(values)}.")
    for number, value in enumerate(values, start=1):
        place = Place(location, "row", number)
        place.check_size(len(json.dumps(value, ensure_ascii=False).encode(errors="replace")))
        yield _json_row(place, value)


def read_csv(path: Path, location: str, delimiter: str) -> Iterator[Row]:
    """Cells stay text: guessing types would turn the label 007 into 7."""
    records = _csv_records(path, location, delimiter)
    if (first := next(records, None)) is None:
        return
    header_place, header = first[0], [name.strip() for name in first[1]]
    _check_header(header_place, header, delimiter)
    named_width = max(index for index, name in enumerate(header, start=1) if name)
    for place, cells in records:
        spilled = any(cell.strip() for cell in cells[named_width:])
        if len(cells) != len(header) or spilled:
            raise place.error(
                f"the row has {len(cells)} cells, but the header on line {header_place.number} has "
                f"{named_width if spilled else len(header)}. The header must come first, and a cell that holds "
                f"{delimiter!r} or a line break needs double quotes around it."
            )
        if [cell.strip("\ufeff ") for cell in cells] == header:
            raise place.error("the header appears again, as when two files are joined. Remove this line.")
        yield Row(place, {name: cell for name, cell in zip(header, cells, strict=True) if name})


def _lines(path: Path, location: str, limit: int = -1) -> Iterator[tuple[Place, str]]:
    """Lines end at LF, CRLF or CR, never at U+2028. `limit` keeps an endless line out of memory."""
    # Escaping bad bytes delays the error until the line that holds them is known.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(limit), ""), start=1):
            place = Place(location, "line", number)
            if _NOT_UTF8.search(line):
                raise place.error("this is not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8.")
            yield place, line


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _object_of_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError(f"the key '{_repeated([key for key, _ in pairs])}' appears twice in one object")
    return members


_JSON = json.JSONDecoder(object_pairs_hook=_object_of_unique_keys)


def _json_row(place: Place, value: Any) -> Row:
    if not isinstance(value, dict):
        raise place.error(f'a row must be an object such as {{"input": ...}}, but this one is {describe(value)}.')
    return Row(place, value)


def _csv_records(path: Path, location: str, delimiter: str) -> Iterator[tuple[Place, list[str]]]:
    """The records that are not blank, each with the line on which it starts."""
    start, size = Place(location, "line", 1), 0

    def measured_lines() -> Iterator[str]:
        nonlocal size
        for _, line in _lines(path, location, limit=MAX_ROW_BYTES + 1):
            size += len(line.encode())
            start.check_size(size)
            yield line

    # The csv module has only a process-wide limit, of 128 KiB a cell by default.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    # Under a header such as 'input, label' the space belongs to the separator. Elsewhere it is data, like an indent.
    padded = f"{delimiter} " in next((line for line in measured_lines() if line.strip()), "")
    size = 0
    reader = csv.reader(measured_lines(), delimiter=delimiter, strict=True, skipinitialspace=padded)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start, size = Place(location, "line", reader.line_num + 1), 0
    except csv.Error as error:
        raise start.error(
            f"a quote is not closed where its cell ends ({error}). Cells are read as separated by {delimiter!r}, "
            'and a quote inside a quoted cell is written twice ("").'
        ) from None


def _check_header(place: Place, header: list[str], delimiter: str) -> None:
    if repeated := _repeated([name for name in header if name]):
        raise place.error(f"the column '{repeated}' appears twice in the header. Rename or remove one.")
    if len(header) == 1 and (other := next((mark for mark in "\t;,|" if mark in header[0]), delimiter)) != delimiter:
        fix = "Name the file .tsv" if other == "\t" else f"Use a .csv file and set csv_delimiter to '{other}'"
        raise place.error(f"the header seems to be separated by {other!r}, not {delimiter!r}. {fix}.")
