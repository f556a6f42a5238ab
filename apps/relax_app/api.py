"""Run a job from Python."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from relax_app.config import TrainConfig
from relax_app.layering import compose
from relax_core import importing_torch
from runkit import Layer, RunResult, StopSignal, check_wandb, explaining_out_of_memory, read_metrics

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TO_SAVE_MEMORY = (
    "Lower --max-tokens-per-gpu or set --gradient-checkpointing (for training), or --kv-cache-gib (for generation)."
)


def train(
    config: TrainConfig | str | os.PathLike[str] | None = None,
    *,
    reward: Callable[..., Any] | None = None,
    **settings: Any,
) -> RunResult:
    """Do what `train-llm` does. `config` is a YAML file or a `TrainConfig`, and `settings` override it as flags do.

    `reward` is `[async] fn(sample)` or `fn(args, sample)`. A mistake raises `ValueError` before any weights load.
    """
    file: Path | Layer | None = None
    if isinstance(config, TrainConfig):
        file = Layer(_paths_as_text(config.model_dump(exclude_unset=True)), "config")
    elif config is not None:
        file = Path(config)
    if reward is not None:
        # Left in config.yaml, the reward that this one replaces would silently score a resumed run.
        settings |= {"rm_type": None, "custom_rm_path": None, "reward_parts": []}
    return run(compose(file, Layer(_paths_as_text(settings), "train()")), reward)


def run(config: TrainConfig, reward: Callable[..., Any] | None = None, *, owns_process: bool = False) -> RunResult:
    """With `owns_process`, a second Ctrl-C ends the process."""
    if not config.export_only:
        config.destination.check(trains=config.trains)
    if config.trains:
        check_wandb(config)
    # Imported here, as they bring in torch: --help and a mistyped flag should not wait for it.
    with importing_torch() if owns_process else nullcontext():
        from transformers.utils.logging import disable_progress_bar

        from relax_app.actions import check_folder, run_evaluation, run_export, run_training, starting_point
        from relax_app.export import check_export_target
        from relax_app.model_defaults import pinned
        from relax_app.plan import make_plan

    disable_progress_bar()
    config = pinned(config)
    check_export_target(config)
    if config.export_only:
        with explaining_out_of_memory(_TO_SAVE_MEMORY):
            return RunResult(folder=config.load, plan={"Export": run_export(config)})
    plan = make_plan(config, reward)
    config = plan.config
    start, described = starting_point(plan), plan.describe()
    carried = check_folder(plan, start) if config.trains else []
    if config.dry_run:
        return RunResult(plan=described)
    for title, text in described.items():
        logger.info("%s: %s", title, text)
    with StopSignal(owns_process=owns_process) as stop, explaining_out_of_memory(_TO_SAVE_MEMORY):
        if config.eval_only:
            figures = _wait_for(run_evaluation(plan, start, lambda: stop.requested))
            folder, metrics = config.save, [{"step": start.state.step if start else 0, **figures}] if figures else []
        else:
            folder = _wait_for(run_training(plan, start, carried, lambda: stop.requested))
            metrics = read_metrics(folder)
    return RunResult(folder=folder, metrics=metrics, plan=described, exit_code=stop.exit_code)


def _paths_as_text(value: Any) -> Any:
    """Most settings that take a path also take a name, and so are text."""
    if isinstance(value, dict):
        return {key: _paths_as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_paths_as_text(inner) for inner in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _wait_for(job: Coroutine[Any, Any, Result]) -> Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's thread already runs a loop, and a thread can run only one.
        with ThreadPoolExecutor(max_workers=1) as thread:
            return thread.submit(asyncio.run, job).result()
    return asyncio.run(job)
