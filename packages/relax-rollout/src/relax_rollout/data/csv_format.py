"""Rows of CSV and TSV files."""

import csv
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from relax_rollout import limits
from relax_rollout.data.row import Place, Row, first_repeated
from relax_rollout.data.text_lines import BLANK, Lines

_DELIMITERS = ",\t;|"
_QUOTED = re.compile(r'"[^"]*"')
_INSIDE_QUOTES = re.compile(r'(?:[^"]++|"")*+')
_UNCLOSED = "Look for a quote that is opened there and never closed."
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=([^"\n ])"?\n')


def read_csv(path: Path, location: str, delimiter: str | None) -> Iterator[Row]:
    """Cells stay text: guessing types would turn the label 007 into 7."""
    with closing(Lines(path, location, limits.MAX_ROW_BYTES)) as lines:
        yield from _rows(lines, delimiter)


def _rows(lines: Lines, delimiter: str | None) -> Iterator[Row]:
    first = _next_nonblank(lines)
    if first and (declared := _EXCEL_DELIMITER_LINE.fullmatch(first[1])):
        delimiter, first = delimiter or declared[1], _next_nonblank(lines)
    if first is None:
        return
    delimiter = delimiter or _delimiter_in(first[1])
    # Under a header such as 'input, label' the space belongs to the separator. Elsewhere it is data, like an indent.
    records = _records(first, lines, delimiter, padded=f"{delimiter} " in first[1])
    if (top := next(records, None)) is None:
        return
    header_place, header = top[0], [name.strip() for name in top[1]]
    _check_header(header_place, header, delimiter)
    named_width = max(index for index, name in enumerate(header, start=1) if name)
    for place, cells in records:
        overflows = any(cell.strip() for cell in cells[named_width:])
        if len(cells) != len(header) or overflows:
            width = named_width if overflows else len(header)
            raise place.error(
                f"the row has {len(cells)} cells, but the header on line {header_place.number} has {width}. Remove "
                f"any title above the column names, and put double quotes around a cell that holds {delimiter!r} or "
                "a line break."
            )
        if [cell.strip("\ufeff ") for cell in cells] == header:
            raise place.error("the header appears again, as when two files are joined. Remove this line.")
        yield Row(place, {name: cell for name, cell in zip(header, cells, strict=True) if name}, header_place)


def _next_nonblank(lines: Lines) -> tuple[Place, str] | None:
    lines.skip(BLANK)
    return next(lines, None)


def _delimiter_in(header: str) -> str:
    """Only the header is looked at, since prompts are full of commas and semicolons."""
    return max(_DELIMITERS, key=_QUOTED.sub("", header).count)


def _records(
    first: tuple[Place, str], lines: Lines, delimiter: str, *, padded: bool
) -> Iterator[tuple[Place, list[str]]]:
    """The records that are not blank, each with the line on which it starts."""
    start, size = first[0], 0
    empty_rows = re.compile(rf"[\s{re.escape(delimiter)}]*")

    def measured_lines() -> Iterator[str]:
        nonlocal start, size
        upcoming: tuple[Place, str] | None = first
        while upcoming:
            place, line = upcoming
            start, size = start if size else place, size + len(line.encode())
            start.check_size(size)
            yield line
            if size:  # A quoted cell is still open. Check its size before the parser buffers it.
                quoted = []
                for text in lines.take_while(_INSIDE_QUOTES):
                    size += len(text.encode())
                    start.check_size(size, _UNCLOSED)
                    quoted.append(text)
                yield from quoted
            else:
                lines.skip(empty_rows)
            upcoming = next(lines, None)

    # The csv module has only a process-wide limit, of 128 KiB a cell by default.
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    try:
        for cells in csv.reader(measured_lines(), delimiter=delimiter, strict=True, skipinitialspace=padded):
            if any(cell.strip() for cell in cells):
                yield start, cells
            size = 0
    except csv.Error as error:
        raise start.error(
            f"a quote is not closed where its cell ends ({error}). Cells are read as separated by {delimiter!r}, "
            'and a quote inside a quoted cell is written twice ("").'
        ) from None


def _check_header(place: Place, header: list[str], delimiter: str) -> None:
    if header[0].startswith("```"):
        raise place.error("this is a code fence, not a header. Remove it, and the one at the end.")
    if repeated := first_repeated(filter(None, header)):
        raise place.error(f"the column '{repeated}' appears twice in the header. Rename or remove one.")
    if len(header) == 1 and (other := _delimiter_in(header[0])) != delimiter and other in header[0]:
        raise place.error(
            f"the header seems to be separated by {other!r}, not {delimiter!r}. Name the file .csv, and leave "
            "csv_delimiter unset."
        )
