"""What an invocation takes from the stored settings of an earlier run. `stated` is its own, still unchecked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runkit import Layer, UsageError, home_expanded, read_config, resolve
from swarm_app.config import DEFAULT_PORTS, OutsideConfig, SwarmConfig, foreign_keys, simulator_named


def from_loaded_run(file: Path, stated: Mapping[str, Any]) -> Layer:
    return _in_simulator(_trained_run(file, "load"), stated)


def from_fine_tuned_run(stated: Mapping[str, Any]) -> Layer:
    """A trained policy needs neither the random warm-up nor epsilon's descent again."""
    file = home_expanded(str(stated["fine_tune"])) / "config.yaml"
    if not file.is_file():
        raise UsageError(f"fine_tune: {file.parent} is not a run folder: it has no config.yaml.")
    stored = _trained_run(file, "fine_tune")
    before = resolve(SwarmConfig, stored)
    if before.is_sweep:
        raise UsageError(f"fine_tune: {file.parent} holds a sweep. Name one of the folders in its runs/.")
    changes = {"warmup": 0, "epsilon": min(before.epsilon, before.eps_min), "fine_tune_checkpoint": "last"}
    return _in_simulator(Layer(stored.values | changes, stored.origin), stated)


def _trained_run(file: Path, key: str) -> Layer:
    stored = read_config(file)
    if "learning_scheme" not in stored.values:
        raise UsageError(f"{key}: {file.parent} is not a run of train-swarm.")
    if stored.values.get("eval_only"):
        raise UsageError(f"{key}: {file.parent} holds an evaluation, and no weights. Repeat it with --config {file}.")
    return stored


def _in_simulator(stored: Layer, stated: Mapping[str, Any]) -> Layer:
    """Less the settings that suit only the run's own simulator, if another is stated."""
    simulator = simulator_named(str(stated.get("simulator", stored.values.get("simulator"))))
    if simulator == stored.values.get("simulator"):
        return stored
    dropped = {*foreign_keys(simulator), *OutsideConfig.model_fields, "eval_episodes"}
    if simulator in DEFAULT_PORTS:
        dropped |= {"num_worlds", "eval_ablations"}
    return Layer({key: value for key, value in stored.values.items() if key not in dropped}, stored.origin)
