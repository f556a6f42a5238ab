"""What an invocation takes from the stored settings of an earlier run. `stated` is its own input, unvalidated."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gsp_agents import ExternalConfig, ExternalSimulator
from runkit import CONFIG, Layer, UsageError, home_expanded, read_config, resolve
from swarm_app.code_paths import CODE_KEYS, absolute_paths, function_names, locate_near
from swarm_app.config import SwarmConfig
from swarm_app.defaults import SCHEDULE_KEYS
from swarm_app.task import canonical_name, foreign_keys, simulator_type

TD3_RATES = frozenset({"alpha", "beta"})
# Format 1 does not record what was chosen. A run with default schedules had these values, or the schema's.
_FORMAT_1_SCHEDULES = {"lr_decay_steps": 400_000, "log_interval": 20_000, "eval_interval": 40_000}


def from_loaded_run(file: Path, stated: Mapping[str, Any]) -> Layer:
    """A resume keeps every setting, schedules included. Only TD3's derived rates follow a new lr."""
    stored = _trained_run(file, "load", stated)
    return _for_simulator(stored.without(stored.derived & TD3_RATES if "lr" in stated else ()), stated)


def from_fine_tuned_run(stated: Mapping[str, Any]) -> Layer:
    """A trained policy skips the random warm-up and starts with epsilon at its floor."""
    file = home_expanded(str(stated["fine_tune"])) / CONFIG
    if not file.is_file():
        raise UsageError(f"fine_tune: {file.parent} is not a run folder: it has no config.yaml.")
    stored = _trained_run(file, "fine_tune", stated)
    before = resolve(SwarmConfig, stored)
    if before.is_sweep:
        raise UsageError(f"fine_tune: {file.parent} holds a sweep. Name one of the folders in its runs/.")
    # The task's other defaults stay as they were, since the networks were shaped and trained by them.
    stored = stored.without(_derived(stored, stated) & {*SCHEDULE_KEYS, *TD3_RATES, "num_worlds", "rollout_length"})
    changes = {"warmup": 0, "epsilon": min(before.epsilon, before.eps_min), "fine_tune_checkpoint": "last"}
    return _for_simulator(
        replace(stored, values=stored.values | changes, defaults=stored.defaults.union(changes)), stated
    )


def from_repeated_run(stored: Layer, stated: Mapping[str, Any], *, resumes: bool) -> Layer:
    """A run's config.yaml given as --config, without the derived settings, which are computed again."""
    stored = _with_pooling(stored)
    if stored.run_format == 1:
        stored = _with_code_located(stored, Path(stored.origin).parent, stated)
    return stored.without(stored.derived if resumes else _derived(stored, stated))


def _derived(stored: Layer, stated: Mapping[str, Any]) -> frozenset[str]:
    if stored.run_format != 1 or not stated.keys() & {"num_steps", "num_episodes"}:
        return stored.derived
    schema = {key: SwarmConfig.model_fields[key].default for key in SCHEDULE_KEYS}
    usual = [*schema.items(), *_FORMAT_1_SCHEDULES.items(), ("lr_decay_steps", stored.values.get("num_steps"))]
    return frozenset(key for key, value in usual if stored.values.get(key) == value)


def _trained_run(file: Path, key: str, stated: Mapping[str, Any]) -> Layer:
    stored = read_config(file)
    if "learning_scheme" not in stored.values:
        raise UsageError(f"{key}: {file.parent} is not a run of train-swarm.")
    if stored.values.get("eval_only"):
        raise UsageError(f"{key}: {file.parent} holds an evaluation, and no weights. Repeat it with --config {file}.")
    stored = _with_pooling(stored)
    if stored.run_format != 1:
        return stored
    untouched = frozenset(key for key in TD3_RATES if stored.values.get(key) == SwarmConfig.model_fields[key].default)
    changes_lr = stated.get("lr", stored.values.get("lr")) != stored.values.get("lr")
    return _with_code_located(stored.without(untouched if changes_lr else ()), file.parent, stated)


def _with_pooling(stored: Layer) -> Layer:
    """A run that was stored without this key did not pool."""
    return replace(stored, values={"pooling": False} | stored.values) if stored.run_format else stored


def _with_code_located(stored: Layer, run: Path, stated: Mapping[str, Any]) -> Layer:
    """Format 1 stored relative paths to user code. A function that is given again by the same name replaces it."""
    values = dict(stored.values)
    for key in CODE_KEYS & values.keys():
        if key not in stated:
            values[key] = locate_near(run, key, values[key])
        elif values[key] and function_names(key, stated[key]) == function_names(key, values[key]):
            values[key] = stated[key]
    return replace(stored, values=values)


def _for_simulator(stored: Layer, stated: Mapping[str, Any]) -> Layer:
    """If another simulator is stated, drops the settings that suit only the run's own."""
    simulator = canonical_name(str(stated.get("simulator", stored.values.get("simulator"))))
    if stored.values.get("simulator") in (simulator, *absolute_paths({"simulator": simulator}).values()):
        return stored
    kind = simulator_type(simulator)
    dropped = {*foreign_keys(kind), *ExternalConfig.model_fields, "eval_episodes"}
    if issubclass(kind, ExternalSimulator):
        dropped |= {"num_worlds", "eval_ablations"}
    if isinstance(stored.values.get("num_robots"), list) and not kind.mixes_team_sizes:
        # The networks were shaped for the largest team.
        stored = replace(stored, values=stored.values | {"num_robots": max(resolve(SwarmConfig, stored).team_sizes)})
    return stored.without(dropped)
