"""What an invocation takes from the stored settings of an earlier run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runkit import Layer, UsageError, home_expanded, resolve
from swarm_app.config import DEFAULT_PORTS, OutsideConfig, SwarmConfig, foreign_keys


def in_simulator(stored: Layer, stated: Mapping[str, Any]) -> Layer:
    """Less those that suit only the run's own simulator, if another is `stated`."""
    simulator = str(stated.get("simulator", stored.values.get("simulator")))
    if simulator == stored.values.get("simulator"):
        return stored
    dropped = {*foreign_keys(simulator), *OutsideConfig.model_fields, "eval_episodes"}
    if simulator in DEFAULT_PORTS:
        dropped.add("num_worlds")
    return Layer({key: value for key, value in stored.values.items() if key not in dropped}, stored.origin)


def fine_tuned_config(stated: Mapping[str, Any]) -> Path:
    """The config file of the run that these unchecked settings fine-tune."""
    file = home_expanded(str(stated["fine_tune"])) / "config.yaml"
    if not file.is_file():
        raise UsageError(f"fine_tune: {file.parent} is not a run folder: it has no config.yaml.")
    return file


def for_fine_tuning(stored: Layer) -> Layer:
    """A trained policy needs neither the random warm-up nor epsilon's descent again."""
    before = resolve(SwarmConfig, stored)
    changes = {"warmup": 0, "epsilon": min(before.epsilon, before.eps_min), "fine_tune_checkpoint": "last"}
    return Layer(stored.values | changes, stored.origin)
