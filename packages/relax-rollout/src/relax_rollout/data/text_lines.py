"""The lines of a text file, each with its line number."""

import re
from collections.abc import Iterator
from pathlib import Path

from relax_rollout import limits
from relax_rollout.data.row import Place

# Bytes that are not UTF-8 decode to these surrogates. NUL is what UTF-16 leaves between letters.
_NOT_UTF8 = re.compile("[\x00\udc80-\udcff]")
_BLOCK_CHARACTERS = limits.MIB

BLANK = re.compile(r"\s*")


class Lines(Iterator[tuple[Place, str]]):
    """Lines end at LF, CRLF or CR, never at U+2028. One that is too long is cut soon past `longest` characters."""

    def __init__(self, path: Path, location: str, longest: int) -> None:
        # Escaping bad bytes delays the error until the line that holds them is known.
        self._file = path.open(encoding="utf-8-sig", errors="surrogateescape")
        self._location, self._longest = location, longest
        self._block, self._at, self._number = "", 0, 1

    def close(self) -> None:
        self._file.close()

    def __next__(self) -> tuple[Place, str]:
        if not self._fill():
            raise StopIteration
        return self.place, self._take(self._block.find("\n", self._at) + 1 or len(self._block))

    @property
    def place(self) -> Place:
        return Place(self._location, "line", self._number)

    def take_while(self, pattern: re.Pattern[str]) -> Iterator[str]:
        """The whole lines that lie within a match of `pattern`, many at a time, as a file can have millions."""
        while self._fill() and (match := pattern.match(self._block, self._at)):
            end = match.end()
            if end < len(self._block) and not (end := self._block.rfind("\n", self._at, end) + 1):
                return
            yield self._take(end)

    def skip(self, pattern: re.Pattern[str]) -> None:
        for _ in self.take_while(pattern):
            pass

    def _fill(self) -> bool:
        if self._at == len(self._block):
            self._block, self._at = self._file.read(_BLOCK_CHARACTERS) + self._file.readline(self._longest + 1), 0
        return bool(self._block)

    def _take(self, end: int) -> str:
        text, self._at = self._block[self._at : end], end
        if ("\0" in text or not text.isascii()) and (bad := _NOT_UTF8.search(text)):
            self._number += text.count("\n", 0, bad.start())
            raise self.place.error("this is not UTF-8 text, or it holds a NUL byte. Save the file as UTF-8.")
        self._number += text.count("\n")
        return text
