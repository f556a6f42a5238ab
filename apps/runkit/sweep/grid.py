"""Expands a sweep's seeds and grid into runs."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from runkit.config_file import setting_name
from runkit.errors import UsageError
from runkit.layers import Layer
from runkit.schema import spell
from runkit.secrets import masked
from runkit.sweep.app import Config, SweepApp
from runkit.sweep.config import SWEEP_KEYS, Settings
from runkit.sweep.results import Run
from runkit.wandb_logging import WandbConfig

MAX_RUNS = 10_000
_LONGEST_NAME = 100


@dataclass(frozen=True)
class _Choice:
    axis: str
    value: str
    label: str
    settings: Settings


def runs_of(app: SweepApp[Config], config: Config) -> list[Run]:
    """Every arm on the first seed, then on the next, so that a sweep that is cut short has covered the arms evenly."""
    seeds = config.seeds or (dict(config)["seed"],)
    if (count := len(seeds) * math.prod(map(len, config.grid.values()))) > MAX_RUNS:
        raise UsageError(f"grid and seeds make {count:,} runs, and a sweep holds at most {MAX_RUNS:,}.")
    fixed = {*SWEEP_KEYS, *app.fixed}
    base = Layer.of_config(app.storable(config), "the sweep", app.derived).without(fixed)
    tests = {name: _normalized(settings, f"tests: {name}", fixed) for name, settings in config.tests.items()}
    axes = [_choices(axis, values, fixed) for axis, values in config.grid.items()]
    arms = [(choices, _arm_config(app, base, choices, tests)) for choices in product(*axes)]
    unrecorded = {*fixed, *app.incidental, *WandbConfig.model_fields}
    runs = {}
    for seed, (choices, arm) in product(seeds, arms):
        labels = [choice.label for choice in choices]
        name = _folder_name(labels, seed)
        if name.lower() in runs:
            raise UsageError(f"grid: {', '.join(labels)} comes twice.")
        seeded = arm.model_copy(update={"seed": seed})
        runs[name.lower()] = Run(
            name=name,
            arm={choice.axis: choice.value for choice in choices},
            label=", ".join(labels) or "all",
            config=seeded,
            settings=masked(seeded.model_dump(mode="json", exclude=unrecorded)),
            tests=tests,
        )
    return list(runs.values())


def _choices(axis: str, values: list[Any] | Mapping[str, Settings | None], fixed: Collection[str]) -> list[_Choice]:
    if isinstance(values, Mapping):
        return [
            _Choice(axis, name, name, _normalized(settings, f"grid: {axis}: {name}", fixed))
            for name, settings in values.items()
        ]
    key = setting_name(axis)
    texts = [spell(masked({key: value})[key]) for value in values]  # Masked, because they go into folder names.
    return [
        _Choice(key, text, f"{key}={text}", _normalized({key: value}, "grid", fixed))
        for text, value in zip(texts, values, strict=True)
    ]


def _normalized(given: Settings | None, origin: str, fixed: Collection[str]) -> Settings:
    settings: Settings = {}
    for key, value in (given or {}).items():
        if (name := setting_name(key)) in settings:
            raise UsageError(f"{origin}: {key} is given twice.")
        if name == "seed" or name in fixed:
            advice = " List them in seeds." if name == "seed" else ""
            raise UsageError(f"{origin}: {key} cannot differ within a sweep.{advice}")
        settings[name] = value
    return settings


def _arm_config(
    app: SweepApp[Config], base: Layer, choices: tuple[_Choice, ...], tests: dict[str, Settings]
) -> Config:
    settings: Settings = {}
    for choice in choices:
        if shared := sorted(settings.keys() & choice.settings.keys()):
            raise UsageError(f"grid: two axes set {shared[0]}.")
        settings |= choice.settings
    origin = f"grid ({', '.join(choice.label for choice in choices)})" if choices else base.origin
    arm = _composed(app, base, Layer(settings, origin))
    for name, test in tests.items():
        _composed(app, Layer.of_config(arm, origin, app.derived), Layer(test, f"tests: {name}"))
    return arm


def _composed(app: SweepApp[Config], base: Layer, changes: Layer) -> Config:
    try:
        return app.compose(base, changes)
    except (UsageError, app.input_error) as error:
        raise UsageError(f"{changes.origin}: {str(error).removeprefix(f'{changes.origin}: ')}") from None


def _folder_name(labels: list[str], seed: int) -> str:
    text = "_".join(labels)
    safe = re.sub(r"[^\w.=+-]+", "-", text, flags=re.ASCII).strip("-.")[:_LONGEST_NAME]
    if safe != text:
        safe += f"-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    return f"{safe.lstrip('-')}_seed-{seed}".removeprefix("_")
