"""The base of every component's config."""

from typing import Any, Self, cast

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Frozen and strict about names. The docstring under a field is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @classmethod
    def part_of(cls, whole: BaseModel) -> Self:
        """This component's share of a config that was composed from several."""
        return cast(Self, cls.model_construct(**{name: getattr(whole, name) for name in cls.model_fields}))

    def with_derived(self, **values: Any) -> Self:
        """A copy with these values, which do not count as chosen by the user."""
        copy = self.model_copy(update=values)
        copy.model_fields_set.intersection_update(self.model_fields_set)
        return copy

    @classmethod
    def changed_in(cls, whole: BaseModel) -> list[str]:
        """The names of this component's settings that are not at their defaults."""
        defaults = {name: field.get_default(call_default_factory=True) for name, field in cls.model_fields.items()}
        return [name for name, default in defaults.items() if getattr(whole, name) != default]
