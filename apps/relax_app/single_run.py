"""One run: it is planned and checked, and then it trains, evaluates or exports."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from transformers.utils.logging import disable_progress_bar

from relax_app.actions import check_folder, run_evaluation, run_export, run_training, starting_point
from relax_app.config import TrainConfig
from relax_app.export import check_export_target
from relax_app.model_defaults import pinned
from relax_app.plan import make_plan
from runkit import RunResult, StopSignal, explaining_out_of_memory, read_metrics

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_TO_SAVE_MEMORY = (
    "Lower --max-tokens-per-gpu or set --gradient-checkpointing (for training), or --kv-cache-gib (for generation)."
)


def run_one(config: TrainConfig, reward: Callable[..., Any] | None = None, *, owns_process: bool = False) -> RunResult:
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
            scores = _run_coroutine(run_evaluation(plan, start, lambda: stop.requested))
            folder, metrics = config.save, [{"step": start.step if start else 0, **scores}] if scores else []
        else:
            folder = _run_coroutine(run_training(plan, start, carried, lambda: stop.requested))
            metrics = read_metrics(folder)
    return RunResult(folder=folder, metrics=metrics, plan=described, exit_code=stop.exit_code)


def _run_coroutine(coroutine: Coroutine[Any, Any, Result]) -> Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        # A notebook's thread already runs a loop, and a thread can run only one.
        with ThreadPoolExecutor(max_workers=1) as thread:
            return thread.submit(asyncio.run, coroutine).result()
    return asyncio.run(coroutine)
