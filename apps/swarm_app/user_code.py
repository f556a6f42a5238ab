"""The user's own functions and classes: the settings that name them, and their import."""

import inspect
import runpy
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, JsonValue, field_validator

from runkit import UsageError, did_you_mean, home_expanded

if TYPE_CHECKING:
    from gsp_agents import Parts
    from swarm_app.config import SwarmConfig

Part = Literal["reward", "observation", "message", "target", "predictor", "learner"]
_ARGUMENTS = {
    "reward": "observation, action, step",
    "observation": "readings",
    "message": "readings",
    "target": "step",
    "predictor": "steps, heard, outputs",
    "learner": "config, inputs, spec, device",
    "callbacks": "actor, metrics, folder",
}


class CustomConfig(BaseModel):
    """Your own parts, each as file.py:name or package.module:name"""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    custom_reward: str | None = None
    """The reward to learn from. Reported returns stay the task's."""
    custom_observation: str | None = None
    """What the learner sees of a robot's raw readings."""
    custom_message: str | None = None
    """The number that a robot sends, in place of --gsp-message."""
    custom_target: str | None = None
    """What to predict, in place of --gsp-target."""
    custom_predictor: str | None = None
    """The predictor's network."""
    custom_learner: str | None = None
    """A gsp_agents.Learner. --learning-scheme still chooses discrete or continuous actions, and the buffer."""
    custom_arguments: dict[Part, dict[str, JsonValue]] = {}
    """Keywords for each of those, such as {"reward": {"weight": 0.1}}."""
    callbacks: tuple[str, ...] = ()
    """Functions that see each row of metrics. They may add to it, or end the run."""

    @field_validator("callbacks", mode="before")
    @classmethod
    def _one_or_several(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given


def load_parts(config: "SwarmConfig") -> "Parts":
    from gsp_agents import Parts

    parts: dict[str, Any] = {}
    for part in get_args(Part):
        if part == "reward" and not config.trains:
            continue
        keywords = config.custom_arguments.get(part, {})
        if reference := getattr(config, f"custom_{part}"):
            parts[part] = _load(f"custom_{part}", reference, _ARGUMENTS[part], keywords)
        elif keywords:
            raise UsageError(f"custom_arguments: there are keywords for the {part}, but custom_{part} is not set.")
    return Parts(**parts)


def load_callbacks(config: CustomConfig) -> list[Callable[..., object]]:
    return [_load("callbacks", reference, _ARGUMENTS["callbacks"], {}) for reference in config.callbacks]


def _load(key: str, reference: str, arguments: str, keywords: dict[str, Any]) -> Callable[..., Any]:
    function = named_callable(key, reference)
    try:
        inspect.signature(function).bind(*arguments.split(), **keywords)
    except TypeError as error:
        call = ", ".join([arguments, *(f"{name}=..." for name in keywords)])
        raise UsageError(f"{key}: {reference} cannot be called with ({call}): {error}") from None
    except ValueError:  # Compiled functions, such as torch's own, have no signature.
        pass
    return partial(function, **keywords)


def named_callable(key: str, reference: str) -> Callable[..., Any]:
    """What `file.py:name` or `package.module:name` names. `key` is the setting, for the message of a mistake."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise UsageError(f"{key}: {reference!r} should be file.py:name or package.module:name.")
    callables = {word: each for word, each in import_members(key, source).items() if callable(each)}
    if name not in callables:
        raise UsageError(f"{key}: {source} has no function or class {name}{did_you_mean(name, callables)}")
    function: Callable[..., Any] = callables[name]
    return function


def import_members(key: str, source: str) -> dict[str, Any]:
    """The names that `file.py` or `package.module` defines."""
    file = home_expanded(source).resolve() if source.endswith(".py") else None
    # A run stores a package of its working directory as `/folder/package.module:name`.
    place, _, module = source.rpartition("/")
    if (folder := str(file.parent if file else Path(place or Path.cwd()))) not in sys.path:
        sys.path.append(folder)  # Last, so that none of the user's files hides a library.
    try:
        members = _members_of(file, file.stat().st_mtime_ns) if file else vars(import_module(module))
    except Exception as error:
        raise UsageError(f"{key}: cannot import {source}: {type(error).__name__}: {error}") from error
    if not file and place and not Path(members.get("__file__") or place).resolve().is_relative_to(place):
        raise UsageError(f"{key}: another {module} hides the one in {place}. Run from another folder.")
    return members


@cache
def _members_of(file: Path, modified: int) -> dict[str, Any]:
    """Run once, and again if it was edited, as between two calls from a notebook."""
    return runpy.run_path(str(file))
