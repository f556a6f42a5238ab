"""Makes the paths to a user's code and folders absolute, so that a run resumes from any working directory."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gsp_agents import simulator_prefix
from runkit import Layer, UsageError, home_expanded, setting_name
from swarm_app.user_code import CustomConfig

logger = logging.getLogger(__name__)

CODE_KEYS = frozenset({"simulator", *CustomConfig.model_fields} - {"custom_arguments"})


def absolute_paths(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings may be unvalidated. A name that cannot be found is left unchanged, for its loader to refuse."""
    return {key: _absolute_setting(setting_name(key), value) for key, value in settings.items()}


def absolute_arms(layer: Layer) -> Layer:
    """`absolute_paths` for the settings within a sweep's `grid` and `tests`."""

    def named(sets: Any) -> Any:
        if not isinstance(sets, dict):
            return sets
        return {name: absolute_paths(each) if isinstance(each, dict) else each for name, each in sets.items()}

    settings = dict(layer.values)
    if "tests" in settings:
        settings["tests"] = named(settings["tests"])
    if isinstance(grid := settings.get("grid"), dict):
        settings["grid"] = {
            axis: [_absolute_setting(setting_name(axis), each) for each in arms]
            if isinstance(arms, list)
            else named(arms)
            for axis, arms in grid.items()
        }
    return replace(layer, values=settings)


def locate_near(run: Path, key: str, value: Any) -> Any:
    """Format 1 stored relative names. Looks for them in the working directory and in the run's parent folders."""

    def find(reference: str) -> str:
        places = (_absolute(reference, folder) for folder in run.resolve().parents)
        near, here = next((each for each in places if each != reference), reference), _absolute(reference, Path.cwd())
        if reference not in (near, here) and near != here:
            raise UsageError(
                f"{key}: {run} was trained with {reference}, which may be {near} or {here}. Give the right one again."
            )
        if near == reference != here:
            logger.warning("%s: %s stored only %s. It is taken to be %s.", key, run, reference, here)
        return near if here == reference else here

    return _each_reference(key, value, find)


def function_names(key: str, value: Any) -> Any:
    return _each_reference(key, value, lambda reference: reference.rpartition(":")[2])


def was_moved(key: str, before: Any, now: Any) -> bool:
    """Whether the two name the same functions, and the files that they were in are gone."""

    def unless_gone(reference: str) -> str:
        source, _, name = reference.rpartition(":")
        return reference if Path(source if source.endswith(".py") else source.rpartition("/")[0]).exists() else name

    return bool(_each_reference(key, before, unless_gone) == function_names(key, now))


def _absolute_setting(key: str, value: Any) -> Any:
    if key == "fine_tune" and isinstance(value, str | Path) and value:
        return type(value)(home_expanded(value).resolve())
    return _each_reference(key, value, lambda reference: _absolute(reference, Path.cwd()))


def _each_reference(key: str, value: Any, change: Callable[[str], str]) -> Any:
    if key not in CODE_KEYS:
        return value
    if isinstance(value, list | tuple):
        return type(value)(_each_reference(key, each, change) for each in value)
    if not isinstance(value, str):
        return value
    if key == "simulator":
        name = value[len(simulator_prefix(value)) :]
        return value.removesuffix(name) + change(name) if ":" in name else value
    return change(value)


def _absolute(reference: str, folder: Path) -> str:
    """`file.py:name` or `package.module:name`, as seen from that folder. An installed module keeps its name."""
    source, _, name = reference.rpartition(":")
    if source.endswith(".py"):
        file = folder / home_expanded(source)
        return f"{file.resolve()}:{name}" if file.is_file() else reference
    package = source.partition(".")[0]
    if not package.isidentifier() or not (local := PathFinder.find_spec(package, [str(folder)])):
        return reference
    if (found := find_spec(package)) and _places(local)[0] not in _places(found) and folder == Path.cwd():
        return reference
    return f"{_places(local)[0]}:{name}" if local.submodule_search_locations is None else f"{folder}/{reference}"


def _places(spec: ModuleSpec) -> list[Path]:
    return [Path(place).resolve() for place in spec.submodule_search_locations or [spec.origin or ""]]
