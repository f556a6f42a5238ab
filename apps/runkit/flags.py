"""Command-line flags and `--help`, made from a schema."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel

from runkit.errors import UsageError, did_you_mean
from runkit.flag_values import syntax_of, untyped
from runkit.schema import FieldType, default_text, field_groups, flag_name, help_text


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
            syntax, default = syntax_of(FieldType.of(field.annotation)), default_text(field)
            text = f"{help_text(field)} ({'required' if default is None else f'default: {default}'})".replace(
                "%", "%%"
            )
            is_switch = syntax.nargs == "?"
            group.add_argument(
                flag_name(name),
                dest=name,
                metavar=syntax.metavar,
                nargs=syntax.nargs,
                const="true" if is_switch else None,
                help=text,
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
            readers[name] = untyped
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
