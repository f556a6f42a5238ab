"""A row as a reader found it, with the place to name when something is wrong with it."""

from typing import Any, NamedTuple

from relax_core.errors import InputError

MAX_ROW_BYTES = 16 * 2**20


class Place(NamedTuple):
    """A 1-based line of a text file, or row of a table."""

    location: str
    unit: str
    number: int

    def error(self, problem: str) -> InputError:
        # Column names and other libraries' messages can hold line breaks.
        return InputError(" ".join(f"{self.location}, {self.unit} {self.number}: {problem}".splitlines()))

    def check_size(self, size: int) -> None:
        if size > MAX_ROW_BYTES:
            raise self.error(f"the row is larger than the limit of {MAX_ROW_BYTES // 2**20} MiB.")


class Row(NamedTuple):
    place: Place
    columns: dict[str, Any]


def describe(value: Any) -> str:
    """A value's type in the words of JSON."""
    kinds = {dict: "an object", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a number"}
    return "null" if value is None else kinds.get(type(value), f"of type {type(value).__name__}")
