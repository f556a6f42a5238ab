"""Which settings a sweep's grid and tests change, and their paths as seen from any working directory."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from relax_app.config import TrainConfig
from runkit import setting_name, with_chosen

Values = dict[str, Any]


def grid_keys(config: TrainConfig) -> set[str]:
    """The settings that at least one arm sets."""
    return {key for axis in _axes(config.grid) for choice in axis for key in choice}


def varied_keys(config: TrainConfig) -> set[str]:
    """The settings that an arm or a test sets."""
    return grid_keys(config) | {setting_name(key) for test in config.tests.values() for key in test or ()}


def set_by_every_arm(grid: object) -> Values:
    """Those settings, with their values in the first arm. The grid need not have been validated."""
    axes = [axis for axis in _axes(grid) if axis]
    return {key: value for axis in axes for key, value in axis[0].items() if all(key in choice for choice in axis)}


def with_absolute_arms(config: TrainConfig, absolute_paths: Callable[[TrainConfig], Values]) -> TrainConfig:
    """`absolute_paths` gives the absolute form of each of a config's settings that may hold a path."""
    path_keys = absolute_paths(config).keys()

    def absolute(key: str, value: Any) -> Any:
        if (name := setting_name(key)) not in path_keys:
            return value
        annotation: Any = TrainConfig.model_fields[name].annotation
        try:
            typed = TypeAdapter(annotation).validate_python(value)
        except ValidationError:
            return value  # The arm's own config reports it, with a better message.
        return to_jsonable_python(absolute_paths(config.model_copy(update={name: typed}))[name]) or value

    def named(sets: Mapping[str, Values | None]) -> Values:
        return {name: each and {key: absolute(key, each[key]) for key in each} for name, each in sets.items()}

    grid = {
        axis: [absolute(axis, value) for value in values] if isinstance(values, list) else named(values)
        for axis, values in config.grid.items()
    }
    return with_chosen(config.model_copy(update={"grid": grid, "tests": named(config.tests)}), config.model_fields_set)


def _axes(grid: object) -> list[list[Values]]:
    """For each axis, the settings of each choice on it."""
    axes = []
    for axis, values in grid.items() if isinstance(grid, dict) else ():
        if isinstance(values, list):
            axes.append([{setting_name(axis): value} for value in values])
        elif isinstance(values, dict):
            sets = (each if isinstance(each, dict) else {} for each in values.values())
            axes.append([{setting_name(key): value for key, value in each.items()} for each in sets])
    return axes
