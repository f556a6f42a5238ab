"""The lines of a text file, each with its place."""

import re
from collections.abc import Iterator
from pathlib import Path

from relax_rollout.data.row import Place

# Bytes that are not UTF-8 decode to these surrogates. NUL is what UTF-16 leaves between letters.
_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")


def read_lines(path: Path, location: str, longest: int) -> Iterator[tuple[Place, str]]:
    """Lines end at LF, CRLF or CR, never at U+2028. One that is too long is cut just past `longest` characters."""
    # Escaping bad bytes delays the error until the line that holds them is known.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), start=1):
            place = Place(location, "line", number)
            if _NOT_UTF8.search(line):
                raise place.error("this is not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8.")
            yield place, line
