"""Run a job from Python."""

import os
from typing import Any

from runkit import RunResult, UsageError, api_layers, check_wandb
from runkit.sweep import run_sweep
from swarm_app.config import SwarmConfig
from swarm_app.layering import compose
from swarm_app.single_run import run_one
from swarm_app.sweep import SwarmSweep


def train(config: SwarmConfig | str | os.PathLike[str] | None = None, **settings: Any) -> RunResult:
    """Do what `train-swarm` does. `config` is a YAML file or a `SwarmConfig`; `settings` override it as flags do.

    A mistake raises `ValueError`, as does a simulator's NaN. Learning that diverges raises `FloatingPointError`.
    An external simulator that times out or sends a malformed message raises `ConnectionError`, after a save.
    A sweep raises only for a mistake: the failures of its runs are in its rows.
    """
    return run(compose(*api_layers(config, settings)))


def run(config: SwarmConfig, *, owns_process: bool = False) -> RunResult:
    """With `owns_process`, a second Ctrl-C ends the process."""
    if not config.export_only:
        config.destination.check(trains=config.trains)
    origin, save = config.fine_tune, config.save
    if origin and save and config.overwrite and save.resolve() in origin.resolve().parents:
        raise UsageError(f"save: --overwrite would clear {save}, which holds the run to --fine-tune")
    if config.trains:
        check_wandb(config)
    if config.is_sweep:
        return run_sweep(SwarmSweep(), config, owns_process=owns_process)
    return run_one(config, owns_process=owns_process)
