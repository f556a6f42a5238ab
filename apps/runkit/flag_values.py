"""How the words after a flag become a value. Checking that value is left to the schema."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

from runkit.schema import FieldType, spell


@dataclass(frozen=True)
class Syntax:
    metavar: str
    nargs: str | None
    """As in argparse: None is exactly one word."""
    read: Callable[[Any], Any]
    """Turns a word, or a list of words, into the value. Raises ValueError if it cannot."""


def syntax_of(kind: FieldType) -> Syntax:
    if kind.values and kind.values.alternatives == (str,):
        return Syntax("NAME VALUE", "*", partial(_pairs, kind))
    if kind.items and not kind.items.is_nested:
        return Syntax(_metavar(kind.items), "*", partial(_several, kind, kind.items))
    if kind.is_nested and kind.allows(str):
        return Syntax("TEXT|JSON", None, _text_or_json)
    if kind.is_nested and kind.choices:
        return Syntax(
            "CHOICE|JSON", None, lambda word: _json(word) if word.startswith(("[", "{")) else _scalar(kind, word)
        )
    if kind.is_nested:
        return Syntax("JSON", None, lambda word: None if _is_none(kind, word) else _json(word))
    if kind.allows(bool):
        return Syntax("true|false", "?", partial(_scalar, kind))
    return Syntax(_metavar(kind), None, partial(_scalar, kind))


def untyped(words: list[str]) -> Any:
    """For a flag that no schema describes. Alone it is true, and a word that is not JSON is text."""
    values = []
    for word in words:
        try:
            values.append(_json(word.lower() if word in ("True", "False") else word))
        except ValueError:
            values.append(word)
    return values if len(values) > 1 else values[0] if values else True


def _metavar(kind: FieldType) -> str:
    names = {float: "X", int: "N", Path: "PATH", str: "TEXT"}
    return next((name for scalar, name in names.items() if kind.allows(scalar)), "CHOICE" if kind.choices else "VALUE")


def _is_none(kind: FieldType, word: str) -> bool:
    return word.lower() in ("none", "null") and kind.allows(NoneType) and not kind.allows(str)


def _scalar(kind: FieldType, word: str) -> Any:
    for choice in kind.choices:
        if word == spell(choice):
            return choice
    if _is_none(kind, word):
        return None
    if kind.allows(bool) and word.lower() in ("true", "false"):
        return word.lower() == "true"
    if kind.allows(int):
        with suppress(ValueError):
            return int(word)
    if kind.allows(int, float):
        with suppress(ValueError):
            return float(word)
    return word


def _several(kind: FieldType, item: FieldType, words: list[str]) -> Any:
    if len(words) == 1:
        if _is_none(kind, words[0]):
            return None
        if words[0].startswith("[") and not item.allows(str, Path):
            return _json(words[0])
        if kind.allows(str, int, float, Path):
            return _scalar(kind, words[0])
    return [_scalar(item, word) for word in words]


def _pairs(kind: FieldType, words: list[str]) -> Any:
    if len(words) == 1:
        if _is_none(kind, words[0]):
            return None
        if words[0].lstrip().startswith("{"):
            return _json(words[0])
        if kind.allows(str):
            return words[0]
    if len(words) % 2:
        raise ValueError(f"expected NAME VALUE pairs or one JSON object, but {words[-1]!r} has no partner")
    return _unique(list(zip(words[::2], words[1::2], strict=True)))


def _text_or_json(word: str) -> Any:
    # Text may begin with a bracket too ("[INST]"), so only what opens like JSON is held to its rules.
    opening = "".join(word.split())
    return _json(word) if opening == "[]" or opening.startswith(("[{", '["', '{"')) else word


def _json(word: str) -> Any:
    try:
        return json.loads(word, object_pairs_hook=_unique)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for name, value in pairs:
        if name in mapping:
            raise ValueError(f"{name!r} is given twice")
        mapping[name] = value
    return mapping
