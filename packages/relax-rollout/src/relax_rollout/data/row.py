"""A row as a reader found it, with the place to name when something is wrong with it."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from relax_core.errors import InputError
from relax_rollout import limits

COLUMNS_KEY = "row_columns"
"""Where a prompt's metadata has the whole row."""

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a number"}


class Place(NamedTuple):
    """A 1-based line of a text file, or row of a table."""

    location: str
    unit: str
    number: int

    def error(self, problem: str) -> InputError:
        # Column names and other libraries' messages can hold line breaks.
        return InputError(" ".join(f"{self.location}, {self.unit} {self.number}: {problem}".splitlines()))

    def check_size(self, size: int) -> None:
        if size > limits.MAX_ROW_BYTES:
            raise self.error(f"the row is larger than the limit of {limits.MAX_ROW_BYTES // limits.MIB} MiB.")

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


class WrittenNumber(float):
    """A float that prints as its file spelled it, such as 1.50 or 1e3."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._text,)


def describe(value: Any) -> str:
    """A value's type in the words of JSON."""
    known = (name for kind, name in _KINDS.items() if isinstance(value, kind))
    return "null" if value is None else next(known, f"of type {type(value).__name__}")


def first_repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)
