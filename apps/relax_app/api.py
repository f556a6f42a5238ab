"""Run a job from Python."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from relax_app.config import TrainConfig
from relax_app.fine_tune import check_source_is_safe
from relax_app.layering import compose
from relax_core import InputError, importing_torch
from runkit import RunResult, api_layers, check_wandb
from runkit.sweep import run_sweep


def train(
    config: TrainConfig | str | os.PathLike[str] | None = None,
    *,
    reward: Callable[..., Any] | None = None,
    **settings: Any,
) -> RunResult:
    """Do what `train-llm` does. `config` is a YAML file or a `TrainConfig`, and `settings` override it as flags do.

    `reward` is `[async] fn(sample)` or `fn(args, sample)`. Invalid input raises `ValueError` before any weights
    load. A sweep raises only for that: the failures of its runs are in its rows.
    """
    if reward is not None:
        # If the replaced reward stayed in config.yaml, it would silently score a resumed run.
        settings |= {"rm_type": None, "custom_rm_path": None, "reward_parts": []}
    return run(compose(*api_layers(config, settings)), reward)


def run(config: TrainConfig, reward: Callable[..., Any] | None = None, *, owns_process: bool = False) -> RunResult:
    """With `owns_process`, a second Ctrl-C ends the process."""
    check_source_is_safe(config)
    if not config.export_only:
        config.destination.check(trains=config.trains)
    if config.trains:
        check_wandb(config)
    if config.is_sweep and reward is not None:
        raise InputError("reward: a sweep's runs are separate processes. Name the function with custom_rm_path.")
    # Imported here, because they bring in torch: --help and a mistyped flag should not wait for it.
    with importing_torch() if owns_process else nullcontext():
        from relax_app.single_run import run_one
        from relax_app.sweep import LlmSweep

    if config.is_sweep:
        return run_sweep(LlmSweep(), config, owns_process=owns_process)
    return run_one(config, reward, owns_process=owns_process)
