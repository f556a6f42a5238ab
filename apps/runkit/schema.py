"""What a config schema says about its fields. Flags, help, errors and the reference all read it here."""

import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python


@dataclass(frozen=True)
class FieldType:
    """A field's type as a flat list of alternatives, with unions and `Annotated` unwrapped."""

    alternatives: tuple[Any, ...]

    @classmethod
    def of(cls, *annotations: Any) -> "FieldType":
        found: list[Any] = []
        for annotation in annotations:
            if get_origin(annotation) is Annotated:
                found += cls.of(get_args(annotation)[0]).alternatives
            elif get_origin(annotation) in (Union, UnionType):
                found += cls.of(*get_args(annotation)).alternatives
            else:
                found.append(annotation)
        return cls(tuple(found))

    def allows(self, *kinds: Any) -> bool:
        return any(kind in self.alternatives for kind in kinds)

    @property
    def choices(self) -> list[Any]:
        literals = [value for kind in self.alternatives if get_origin(kind) is Literal for value in get_args(kind)]
        return literals + [member.value for kind in self._subclasses(Enum) for member in kind]

    @property
    def models(self) -> list[type[BaseModel]]:
        return self._subclasses(BaseModel)

    @property
    def items(self) -> "FieldType | None":
        """The type of the elements, if the field can be a list, tuple or set."""
        kinds = [kind for kind in self._subclasses(Sequence, Set) if kind not in (str, bytes)]
        elements = [element for kind in kinds for element in get_args(kind) or (Any,) if element is not ...]
        return FieldType.of(*elements) if kinds else None

    @property
    def values(self) -> "FieldType | None":
        """The type of the values, if the field can be a dict."""
        kinds = self._subclasses(Mapping)
        return FieldType.of(*((get_args(kind) or (Any,))[-1] for kind in kinds)) if kinds else None

    @property
    def is_nested(self) -> bool:
        return bool(self.models or self.items or self.values)

    def at(self, *path: str | int) -> "FieldType":
        """The type found by following keys and indices. It has no alternatives if the path leads nowhere."""
        if not path:
            return self
        key = path[0]
        inner = self.items if isinstance(key, int) else self.values
        fields = [model.model_fields[key].annotation for model in self.models if key in model.model_fields]
        return FieldType.of(*fields, *(inner.alternatives if inner else ())).at(*path[1:])

    def _subclasses(self, *bases: type) -> list[Any]:
        return [
            kind
            for kind in self.alternatives
            if isinstance(origin := get_origin(kind) or kind, type) and issubclass(origin, bases)
        ]


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def field_groups(schema: type[BaseModel]) -> dict[str, dict[str, FieldInfo]]:
    """The fields by title of the class that declares them. Overriding a default does not move a field."""
    groups: dict[str, dict[str, FieldInfo]] = {}
    remaining = dict(schema.model_fields)
    for model in _models(schema.__mro__):
        inherited = {name for base in _models(model.__bases__) for name in base.model_fields}
        title = (model.__doc__ or "").strip().partition("\n")[0].rstrip(".") or model.__name__
        for name in model.model_fields:
            if name in remaining and name not in inherited:
                groups.setdefault(title, {})[name] = remaining.pop(name)
    return groups


def _models(classes: Sequence[type]) -> list[type[BaseModel]]:
    return [cls for cls in classes if issubclass(cls, BaseModel) and cls is not BaseModel]


def help_text(field: FieldInfo) -> str:
    """The description on one line, followed by the choices."""
    kind = FieldType.of(field.annotation)
    choices = ", ".join(map(spell, kind.choices or (kind.items or kind).choices))
    return " ".join(f"{field.description or ''} {f'Choices: {choices}.' if choices else ''}".split())


def default_text(field: FieldInfo) -> str | None:
    """The default as a user would write it, or None if the field is required."""
    if field.is_required():
        return None
    if field.default_factory_takes_validated_data:
        return "derived"
    return spell(to_jsonable_python(field.get_default(call_default_factory=True), fallback=str))


def spell(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, str) and value and value.isprintable() and value == value.strip():
        return value
    return json.dumps(value, ensure_ascii=False)


def config_reference(schema: type[BaseModel]) -> str:
    """The settings reference for the docs: one Markdown table for each group of flags."""
    lines = []
    for title, fields in field_groups(schema).items():
        lines += [f"## {title}", "", "| Flag | Default | Meaning |", "|---|---|---|"]
        for name, field in fields.items():
            default = default_text(field)
            cells = [f"`{flag_name(name)}`", "required" if default is None else f"`{default}`", help_text(field)]
            lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)
