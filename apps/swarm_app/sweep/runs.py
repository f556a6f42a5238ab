"""The runs that a sweep's config stands for."""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from runkit import Layer, UsageError, setting_name, spell
from runkit.secrets import masked
from swarm_app.config import SwarmConfig
from swarm_app.layering import INVOCATION, as_layer, compose, storable
from swarm_app.sweep.config import SweepConfig

MAX_RUNS = 10_000
_SWEEP_KEYS = set(SweepConfig.model_fields)
# Where a run computes and who is told of it change none of its results.
_INCIDENTAL = {"device", "threads", "keep_checkpoints", "use_wandb", "wandb_project", "wandb_group", "wandb_mode"}
_LONGEST_NAME = 100

Settings = dict[str, Any]


@dataclass(frozen=True)
class Run:
    name: str
    arm: dict[str, str]
    """Its place on each axis of the grid."""
    label: str
    """The same in words. Runs that differ only in their seed share it."""
    config: SwarmConfig
    tests: dict[str, Settings]

    @property
    def settings(self) -> Settings:
        """All that decides its training, without any secret."""
        return masked(self.config.model_dump(mode="json", exclude={*_INCIDENTAL, *_SWEEP_KEYS, *INVOCATION}))


@dataclass(frozen=True)
class _Choice:
    axis: str
    value: str
    words: str
    settings: Settings


def runs_of(config: SwarmConfig) -> list[Run]:
    """Every arm on the first seed, then on the next, so that a sweep cut short has as much of each."""
    seeds = config.seeds or (config.seed,)
    if (count := len(seeds) * math.prod(map(len, config.grid.values()))) > MAX_RUNS:
        raise UsageError(f"grid and seeds make {count:,} runs, and a sweep holds at most {MAX_RUNS:,}.")
    base = as_layer(storable(config), "the sweep", exclude=_SWEEP_KEYS)
    tests = {name: _checked(settings, f"tests: {name}") for name, settings in config.tests.items()}
    axes = [_choices(axis, values) for axis, values in config.grid.items()]
    arms = [(choices, _arm_config(base, choices, tests)) for choices in product(*axes)]
    runs = {}
    for seed, (choices, arm) in product(seeds, arms):
        words = [choice.words for choice in choices]
        name = _folder_name(words, seed)
        if name.lower() in runs:
            raise UsageError(f"grid: {', '.join(words)} comes twice.")
        place = {choice.axis: choice.value for choice in choices}
        runs[name.lower()] = Run(name, place, ", ".join(words) or "all", arm.model_copy(update={"seed": seed}), tests)
    return list(runs.values())


def _choices(axis: str, values: list[Any] | Mapping[str, Settings | None]) -> list[_Choice]:
    if isinstance(values, Mapping):
        return [_Choice(axis, name, name, _checked(each, f"grid: {axis}: {name}")) for name, each in values.items()]
    key = setting_name(axis)
    words = [spell(masked({key: each})[key]) for each in values]  # They become the names of folders.
    return [
        _Choice(key, word, f"{key}={word}", _checked({key: each}, "grid"))
        for word, each in zip(words, values, strict=True)
    ]


def _checked(given: Settings | None, origin: str) -> Settings:
    settings: Settings = {}
    for key, value in (given or {}).items():
        if (name := setting_name(key)) in settings:
            raise UsageError(f"{origin}: {key} is given twice.")
        if name in {"seed", *_SWEEP_KEYS, *INVOCATION}:
            advice = " List them in seeds." if name == "seed" else ""
            raise UsageError(f"{origin}: {key} cannot differ within a sweep.{advice}")
        settings[name] = value
    return settings


def _arm_config(base: Layer, choices: tuple[_Choice, ...], tests: dict[str, Settings]) -> SwarmConfig:
    settings: Settings = {}
    for choice in choices:
        if shared := sorted(settings.keys() & choice.settings.keys()):
            raise UsageError(f"grid: two axes set {shared[0]}.")
        settings |= choice.settings
    origin = f"grid ({', '.join(choice.words for choice in choices)})" if choices else base.origin
    arm = _composed(base, Layer(settings, origin))
    for name, test in tests.items():
        _composed(as_layer(arm, origin), Layer(test, f"tests: {name}"))
    return arm


def _composed(base: Layer, changes: Layer) -> SwarmConfig:
    try:
        config = compose(base, changes, strict=False)
    except UsageError as error:
        raise UsageError(f"{changes.origin}: {str(error).removeprefix(f'{changes.origin}: ')}") from None
    if config.is_outside:
        raise UsageError(
            f"{changes.origin}: a sweep cannot use {config.simulator}, as its runs would share the ports."
        )
    return config


def _folder_name(words: list[str], seed: int) -> str:
    text = "_".join(words)
    safe = re.sub(r"[^\w.=+-]+", "-", text, flags=re.ASCII).strip("-.")[:_LONGEST_NAME]
    if safe != text:
        safe += f"-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return f"{safe.lstrip('-')}_seed-{seed}".removeprefix("_")
