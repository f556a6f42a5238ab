"""Merging settings from several origins into one checked config."""

import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from runkit.errors import UsageError, did_you_mean
from runkit.schema import FieldType, flag_name
from runkit.secrets import masked, require_variables, restored, scrubbed

Config = TypeVar("Config", bound=BaseModel)
KeyPath = tuple[str | int, ...]

_WRONG_SHAPE = frozenset({"tuple_type", "list_type", "too_long", "too_short", "missing"})
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120
_brief.maxlevel = 2


@dataclass(frozen=True)
class Layer:
    values: dict[str, Any]
    origin: str
    """Where a user would change these values: a file's name, or "command line"."""
    defaults: frozenset[str] = frozenset()
    """The keys whose values are defaults, and were not chosen by the user."""
    derived: frozenset[str] = frozenset()
    """The `defaults` that a run derived from its other settings."""
    run_format: int | None = None
    """The folder's format, if this is a run's config.yaml. Format 1 does not say what was chosen."""

    @classmethod
    def of_defaults(cls, values: Mapping[str, Any], origin: str) -> Self:
        return cls(dict(values), origin, defaults=frozenset(values))

    @classmethod
    def of_config(cls, config: BaseModel, origin: str, derived: Collection[str]) -> Self:
        """What reading the config back from a run's folder would give."""
        values = config.model_dump(mode="json")
        defaults = frozenset(values.keys() - config.model_fields_set)
        return cls(values, origin, defaults=defaults, derived=defaults.intersection(derived))

    @property
    def chosen(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self.defaults}

    def without(self, keys: Collection[str]) -> Self:
        return replace(self, values={key: value for key, value in self.values.items() if key not in keys})


def resolve(schema: type[Config], *layers: Layer) -> Config:
    """Build the config. A later layer replaces a key's whole value. Each problem is a line of one UsageError.

    The config's `model_fields_set` holds only the keys whose values were chosen.
    """
    values = restored({key: value for layer in layers for key, value in layer.values.items()})
    origins = {key: layer.origin for layer in layers for key in layer.values}
    root = FieldType.of(schema)
    problems = dict(_booleans_for_numbers(root, values, ()))
    forms: dict[str, str] = {}
    try:
        config = schema.model_validate(values)
    except ValidationError as error:
        by_path = _by_path(error, values)
        problems = {path: _explain(root, path, errors) for path, errors in by_path.items()} | problems
        forms = _forms_of_rows(schema, by_path)
    if problems:
        require_variables({key: values[key] for key in values if (key,) in problems})
        lines = [_line(path, problem, origins) for path, problem in problems.items()]
        raise UsageError(scrubbed("\n".join([*lines, *(f"{key} takes: {form}" for key, form in forms.items())])))
    from_defaults = {key: key in layer.defaults for layer in layers for key in layer.values}
    return with_chosen(config, {key for key, is_default in from_defaults.items() if not is_default})


def with_chosen(config: Config, chosen: Collection[str]) -> Config:
    """The same settings, with `chosen` as their `model_fields_set`."""
    copy = config.model_copy()
    copy.model_fields_set.clear()
    copy.model_fields_set.update(chosen)
    return copy


def _line(path: KeyPath, problem: str, origins: Mapping[str, str]) -> str:
    if not path:
        return problem
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")
    origin = origins.get(str(path[0]))
    return f"{origin}: {key}: {problem}" if origin else f"{key}: {problem}"


def _booleans_for_numbers(kind: FieldType, value: object, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    """pydantic takes true for 1, and its strict mode would also refuse a list for a tuple or text for a path."""
    if isinstance(value, bool):
        numeric = kind.allows(int, float) or any(type(choice) is int for choice in kind.choices)
        if numeric and not kind.allows(bool):
            yield path, f"should be a number, got {str(value).lower()}"
    elif isinstance(value, dict | list | tuple) and kind.is_nested:
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _booleans_for_numbers(kind.at(key), inner, (*path, key))


def _by_path(error: ValidationError, values: dict[str, Any]) -> dict[KeyPath, list[ErrorDetails]]:
    """A union reports once for each alternative. Keep the alternatives that got furthest into the value."""
    found: dict[KeyPath, list[ErrorDetails]] = defaultdict(list)
    for details in error.errors():
        if not _follows_from_another(details):
            found[_key_path(details, values)].append(details)
    parents = {path[:length] for path in found for length in range(1, len(path))}
    return {path: errors for path, errors in found.items() if path not in parents}


def _follows_from_another(details: ErrorDetails) -> bool:
    if details["type"] == "too_short":  # pydantic counts only the items that were valid.
        return bool(len(details["input"]) >= details["ctx"]["min_length"])
    return details["type"] == "default_factory_not_called"


def _forms_of_rows(schema: type[BaseModel], by_path: Mapping[KeyPath, list[ErrorDetails]]) -> dict[str, str]:
    """The help of each list of lists that has a row of the wrong shape, as the errors do not say what a row holds."""
    keys = [
        str(path[0])
        for path, errors in by_path.items()
        if len(path) > 1 and all(isinstance(part, int) for part in path[1:]) and errors[0]["type"] in _WRONG_SHAPE
    ]
    fields = schema.model_fields
    return {key: " ".join(text.split()) for key in keys if key in fields and (text := fields[key].description)}


def _key_path(details: ErrorDetails, value: Any) -> KeyPath:
    """The error's location, without the names that pydantic gives to the alternatives of a union."""
    path = []
    for index, part in enumerate(details["loc"]):
        in_list = isinstance(value, list | tuple) and isinstance(part, int) and part < len(value)
        if in_list or (isinstance(value, dict) and part in value):
            value = value[part]
            path.append(part)
        elif index == 0 or (details["type"] == "missing" and index == len(details["loc"]) - 1):
            value = None
            path.append(part)
    return tuple(path)


def _explain(root: FieldType, path: KeyPath, errors: list[ErrorDetails]) -> str:
    kind, value = errors[0]["type"], errors[0]["input"]
    if kind == "extra_forbidden":
        names = [name for model in root.at(*path[:-1]).models for name in model.model_fields]
        return "unknown key" + did_you_mean(str(path[-1]), names)
    if kind == "missing":
        return f"required; set it with {flag_name(str(path[0]))}" if len(path) == 1 else "required"
    message = " or ".join(dict.fromkeys(map(_message, errors)))
    if not path:
        return message
    if kind == "string_type" and isinstance(value, int | float):
        hint = "; put it in quotes"
    else:
        hint = did_you_mean(value, map(str, root.at(*path).choices)) if isinstance(value, str) else ""
    (shown,) = masked({str(path[-1]): scrubbed(value)}).values()  # Before shortening, which could split a secret.
    return f"{message}, got {_brief.repr(shown)}{hint}"


def _message(details: ErrorDetails) -> str:
    message = details["msg"].removeprefix("Value error, ").removeprefix("Assertion failed, ")
    if details["type"] == "tuple_type":  # YAML has only lists.
        return "should be a valid list"
    if details["type"] == "too_short":
        return f"should have at least {details['ctx']['min_length']} item(s)"
    if details["type"] == "too_long":
        return f"should have at most {details['ctx']['max_length']} item(s)"
    return message.replace("Input should", "should", 1).partition(", unable to parse")[0]
