"""Command-line flags and `--help`, made from a schema. Checking their values is left to the schema."""

import argparse
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, NamedTuple, NoReturn

from pydantic import BaseModel

from runkit.errors import UsageError, did_you_mean
from runkit.schema import FieldType, default_text, field_groups, flag_name, help_text, spell


@dataclass(frozen=True)
class Flags:
    config: Path | None
    values: dict[str, Any]
    """Only the flags that were given, by field name."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # argparse's own pattern takes -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message.removeprefix("argument "))


def parse_flags(
    schema: type[BaseModel],
    argv: Sequence[str],
    *,
    prog: str,
    description: str,
    also_accepts: Callable[[str], bool] = lambda name: False,
) -> Flags:
    """Read `argv`, which leaves out the program's name. `--help` prints and raises SystemExit.

    A name that the schema lacks is accepted if `also_accepts` says so.
    """
    usage = "%(prog)s [--config FILE] [--FLAG VALUE ...]"
    parser = Parser(prog=prog, usage=usage, description=description, argument_default=argparse.SUPPRESS)
    parser.add_argument("--config", metavar="FILE", action="append", help="A YAML file of settings. Flags win.")
    known = ["--config", "--help"]
    readers: dict[str, Callable[[Any], Any]] = {}
    for title, fields in field_groups(schema).items():
        group = parser.add_argument_group(title)
        for name, field in fields.items():
            syntax, default = _syntax_of(FieldType.of(field.annotation)), default_text(field)
            text = f"{help_text(field)} ({'required' if default is None else f'default: {default}'})"
            is_switch = syntax.nargs == "?"
            group.add_argument(
                flag_name(name),
                metavar=syntax.metavar,
                nargs=syntax.nargs,
                const="true" if is_switch else None,
                help=text.replace("%", "%%"),
            )
            known.append(flag_name(name))
            readers[name] = syntax.read
            if is_switch and f"no_{name}" not in schema.model_fields:
                negation = flag_name(f"no_{name}")
                group.add_argument(negation, dest=name, action="store_const", const="false", help=argparse.SUPPRESS)
                known.append(negation)
    for word in argv:
        name = word.partition("=")[0].removeprefix("--").replace("-", "_")
        if word.startswith("--") and flag_name(name) not in known and also_accepts(name):
            parser.add_argument(flag_name(name), dest=name, nargs="*", help=argparse.SUPPRESS)
            known.append(flag_name(name))
            readers[name] = _untyped
    parser.epilog = "Every true|false flag --x also has --no-x. An optional setting that is not text accepts none."

    namespace, unknown = parser.parse_known_args([_with_dashes(word, known) for word in argv])
    if unknown:
        # Report them all at once, because a command written for another trainer may have dozens.
        words = dict.fromkeys([unknown[0], *(word for word in unknown if word.startswith("--"))])
        raise UsageError("\n".join(_not_understood(word, known) for word in words))
    given = vars(namespace)
    files = given.pop("config", [])
    if len(files) > 1:
        raise UsageError("--config is given more than once; it takes one file")
    values = {}
    for name, words in given.items():
        try:
            values[name] = readers[name](words)
        except ValueError as error:
            raise UsageError(f"{flag_name(name)}: {error}") from None
    return Flags(Path(files[0]) if files else None, values)


def _with_dashes(word: str, known: list[str]) -> str:
    flag, equals, value = word.partition("=")
    dashed = flag.replace("_", "-")
    return dashed + equals + value if flag.startswith("--") and dashed in known else word


def _not_understood(word: str, known: list[str]) -> str:
    if not word.startswith("-"):
        hint = f"; did you mean --config {word}?" if word.endswith((".yaml", ".yml")) else "; see --help"
        return f"unexpected argument {word!r}{hint}"
    flag = word.partition("=")[0]
    return f"unknown flag {flag}{did_you_mean(flag_name(flag.lstrip('-')), known) or '; see --help'}"


class _Syntax(NamedTuple):
    """How the words after a flag become a value."""

    metavar: str
    nargs: str | None
    """As in argparse: None is exactly one word."""
    read: Callable[[Any], Any]
    """Turns a word, or a list of words, into the value. Raises ValueError if it cannot."""


def _syntax_of(kind: FieldType) -> _Syntax:
    if kind.values and kind.values.alternatives == (str,):
        return _Syntax("NAME VALUE", "*", partial(_pairs, kind))
    if kind.items and not kind.items.is_nested:
        return _Syntax(_metavar(kind.items), "*", partial(_several, kind, kind.items))
    if kind.is_nested and kind.allows(str):
        return _Syntax("TEXT|JSON", None, _text_or_json)
    if kind.is_nested and kind.choices:
        return _Syntax(
            "CHOICE|JSON", None, lambda word: _json(word) if word.startswith(("[", "{")) else _scalar(kind, word)
        )
    if kind.is_nested:
        return _Syntax("JSON", None, lambda word: None if _is_none(kind, word) else _json(word))
    if kind.allows(bool):
        return _Syntax("true|false", "?", partial(_scalar, kind))
    return _Syntax(_metavar(kind), None, partial(_scalar, kind))


def _untyped(words: list[str]) -> Any:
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
