"""Lists and objects that a cell holds as text, as CSV must and other formats sometimes do."""

import ast
import io
import tokenize
import warnings
from contextlib import suppress
from itertools import pairwise
from typing import Any

from relax_rollout import limits
from relax_rollout.data.json_formats import JSON
from relax_rollout.data.row import Place


def parse_json(text: str, place: Place, name: str) -> Any:
    """Parse JSON, or a Python literal as pandas writes it."""
    try:
        value = _parsed(text)
    except ValueError as error:
        raise place.error(f"{name} is text that should be JSON, but is broken ({error}).") from None
    place.check_nesting([value])
    return value


def parse_if_json(value: Any, place: Place) -> Any:
    """Parse a text that holds a list or an object. Any other text, and any other value, is returned as it is."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        parsed = _parsed(value)
    except ValueError:
        return value
    place.check_nesting(parsed)
    return parsed


def _parsed(text: str) -> Any:
    try:
        return JSON.decode(text)
    except (ValueError, RecursionError) as error:
        problem = str(error)
    if len(text) <= limits.MAX_PROMPT_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
            with warnings.catch_warnings(action="error"):  # Python only warns of an escape that it does not know.
                value = ast.literal_eval(_ArraysAsLists().visit(ast.parse(_with_commas(text.strip()), mode="eval")))
            if isinstance(value, list | dict) and _is_data(value):
                return value
    raise ValueError(problem)


class _ArraysAsLists(ast.NodeTransformer):
    """A list that pandas read from Parquet is printed as `array([...], dtype=object)`."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and node.args
        return self.visit(node.args[0]) if is_array else node


def _with_commas(text: str) -> str:
    """NumPy prints a list without commas, and Python would join its strings into one."""
    tokens = [token for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
    pieces = []
    for token, following in pairwise(tokens):
        ends = token.type == tokenize.STRING or token.string == "}"
        starts = following.type == tokenize.STRING or following.string == "{"
        pieces.append(f"{token.string}," if ends and starts else token.string)
    return " ".join([*pieces, *(token.string for token in tokens[-1:])])


def _is_data(value: Any) -> bool:
    """Whether JSON could hold it. A Python literal may also be a set, or the '...' of a list that NumPy shortened."""
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(item) for key, item in value.items())
    if isinstance(value, list):
        return all(map(_is_data, value))
    return isinstance(value, str | bytes | int | float | None)
