"""The base of every component's config."""

from typing import Self, cast

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Frozen and strict about names. The docstring under a field is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def part_of(cls, whole: BaseModel) -> Self:
        """This component's share of a config that was composed from several."""
        return cast(Self, cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields}))

    @classmethod
    def changed_in(cls, whole: BaseModel) -> list[str]:
        """The names of this component's settings that are not at their defaults."""
        defaults = {name: field.get_default(call_default_factory=True) for name, field in cls.model_fields.items()}
        return [name for name, default in defaults.items() if getattr(whole, name) != default]
