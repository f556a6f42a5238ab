"""A row as a reader found it, with its position for error messages."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from relax_core import COLUMNS_KEY as COLUMNS_KEY
from relax_core import InputError, suggest
from relax_rollout import limits

_ABSENT = object()
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a number"}


class Place(NamedTuple):
    """A 1-based line of a text file, or row of a table."""

    location: str
    unit: str
    number: int

    def error(self, problem: str) -> InputError:
        # Column names and other libraries' messages can hold line breaks.
        return InputError(" ".join(f"{self.location}, {self.unit} {self.number}: {problem}".splitlines()))

    @contextmanager
    def in_errors(self, context: str = "") -> Iterator[None]:
        """Put this position, and then `context`, before the message of any InputError from the block."""
        try:
            yield
        except InputError as error:
            raise self.error(f"{context}{error}") from error

    def check_size(self, size: int, hint: str = "") -> None:
        if size > limits.MAX_ROW_BYTES:
            raise self.error(f"{limits.too_large('the row', limits.MAX_ROW_BYTES)}. {hint}".rstrip())

    def check_nesting(self, value: dict[str, Any] | list[Any]) -> None:
        level = [value]
        for _ in range(limits.MAX_ROW_NESTING):
            children = (item.values() if isinstance(item, dict) else item for item in level)
            if not (level := [child for items in children for child in items if isinstance(child, (dict, list))]):
                return
        raise self.error(f"the row is nested deeper than the limit of {limits.MAX_ROW_NESTING} levels.")


class Row(NamedTuple):
    place: Place
    columns: dict[str, Any]
    header: Place | None = None
    """The line that named the columns, in CSV."""
    padded: dict[str, Any] | None = None
    """The columns as an Arrow table has them, where each object has the keys of all the others, as nulls."""

    @property
    def as_stored(self) -> dict[str, Any]:
        return self.columns if self.padded is None else self.padded

    def has(self, key: str) -> bool:
        return _look_up(self.as_stored, key) is not _ABSENT

    def get(self, key: str, *, as_stored: bool = False) -> Any:
        value = _look_up(self.as_stored if as_stored else self.columns, key)
        return None if value is _ABSENT else value

    def require(self, key: str, setting: str) -> Any:
        """The cell of a column that `setting` names, which the row must have."""
        if self.has(key):
            return self.get(key)
        names = list(_dotted_names(self.as_stored))
        hint = suggest(key, names) if names else "The row is empty."
        if self.header:
            hint += f" Line {self.header.number} is read as the header, so remove any title above the column names."
        raise self.place.error(f"no column '{key}' ({setting}). {hint}")


class WrittenNumber(float):
    """A float that prints as it was written in its file, such as 1.50 or 1e3."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def type_of(value: Any) -> str:
    """The JSON name of a value's type, for messages."""
    known = (name for kind, name in _KINDS.items() if isinstance(value, kind))
    return "null" if value is None else next(known, f"of type {type(value).__name__}")


def first_repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _look_up(columns: dict[str, Any], key: str) -> Any:
    """The column of exactly that name, or else a path into nested objects, or else the name in another case."""
    if key in columns:
        return columns[key]
    for name, value in columns.items():
        if isinstance(value, dict) and key.startswith(f"{name}."):
            found = _look_up(value, key.removeprefix(f"{name}."))
            if found is not _ABSENT:
                return found
    wanted = key.lower()
    return next((value for name, value in columns.items() if str(name).strip().lower() == wanted), _ABSENT)


def _dotted_names(columns: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in columns.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from _dotted_names(value, f"{prefix}{name}.")
