"""One run: it is planned and checked, and then it trains, evaluates or exports."""

import asyncio
import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from transformers.utils.logging import disable_progress_bar

from relax_app.checkpoint import Checkpoint
from relax_app.config import TrainConfig
from relax_app.data_position import DataPosition, origin_of
from relax_app.derived import DERIVED
from relax_app.export import check_export_target, export, export_flags
from relax_app.fine_tune import START
from relax_app.layering import storable
from relax_app.plan import Plan, make_plan, pinned
from relax_app.recorder import FolderRecorder
from relax_app.report import write_run_report
from relax_app.sample_rows import write_evaluation
from relax_app.scores import eval_scores
from relax_app.starting_model import with_starting_model
from relax_app.status import write_status
from relax_backends import Models, model_for
from relax_core import InputError, Metrics, RunState, Sample, on_device, run_now
from runkit import (
    VIEWS,
    Progress,
    RunDescription,
    RunFolder,
    RunResult,
    StopSignal,
    UsageError,
    explaining_out_of_memory,
    read_metrics,
    wandb_log,
)

logger = logging.getLogger(__name__)


_TO_SAVE_MEMORY = (
    "Lower --max-tokens-per-gpu or set --gradient-checkpointing (for training), or --kv-cache-gib (for generation)."
)


def run_one(config: TrainConfig, reward: Callable[..., Any] | None = None, *, owns_process: bool = False) -> RunResult:
    disable_progress_bar()
    config, starting_model = with_starting_model(config)
    config = pinned(config)
    check_export_target(config)
    if config.export_only:
        with explaining_out_of_memory(_TO_SAVE_MEMORY):
            return RunResult(folder=config.load, plan={"Export": _run_export(config)})
    which = config.checkpoint if config.branches else None
    plan = make_plan(config.with_derived(checkpoint="last") if which else config, reward, starting_model)
    plan, start = _starting_point(plan, which)
    config, described = plan.config, plan.describe()
    if config.trains:
        names = [*(VIEWS if config.layout else ()), *_in_start_folder(plan)]
        config.destination.check_room(start.step if start else None, plan.job.steps, samples=True, names=names)
    carried = start.to_copy(config) if start and config.trains else []
    if config.dry_run:
        return RunResult(plan=described)
    plan.task.rewards.reach_judge()
    for title, text in described.items():
        logger.info("%s: %s", title, text)
    with StopSignal(owns_process=owns_process) as stop, explaining_out_of_memory(_TO_SAVE_MEMORY):
        if config.eval_only:
            scores = run_now(_run_evaluation(plan, start, lambda: stop.requested))
            folder, metrics = config.save, [{"step": start.step if start else 0, **scores}] if scores else []
        else:
            folder = run_now(_run_training(plan, start, carried, lambda: stop.requested))
            metrics = read_metrics(folder)
    return RunResult(folder=folder, metrics=metrics, plan=described, exit_code=stop.exit_code)


def check_checkpoint_choice(plan: Plan) -> None:
    which = plan.config.checkpoint
    if plan.config.trains and which.isdigit() and not 0 < int(which) <= plan.job.steps:
        raise InputError(f"checkpoint: the run has steps 1 to {plan.job.steps}, not {which}.")


def _in_start_folder(plan: Plan) -> list[str]:
    """The files that are already where a new run will put its starting model."""
    run = plan.config.destination.path
    found = [run / START, *(run / START).rglob("*")] if _writes_starting_model(plan) else []
    return [str(file.relative_to(run)) for file in found if not file.is_dir()]


def _writes_starting_model(plan: Plan) -> bool:
    return plan.starting_model is not None and not plan.config.destination.resumes_in_place


def _starting_point(plan: Plan, branch_at: str | None) -> tuple[Plan, Checkpoint | None]:
    """The checkpoint that this invocation resumes or evaluates, and the plan that goes on from it."""
    config, data = plan.config, plan.task.data
    start = Checkpoint.read(config.load, branch_at) if config.load and branch_at else Checkpoint.to_load(config)
    if start:
        start.require(plan.models, None if config.allow_data_change else data)
        # Format 1 misread some prompts, and its runs go on in place with the whole ones.
        if (
            data.train
            and (config.allow_data_change or start.has_checksums)
            and (origin := origin_of(start, data.train))
        ):
            plan = plan.with_data_from(origin)
    check_checkpoint_choice(plan)
    if not (start and config.trains):
        return plan, start
    if (step := start.step) > (steps := plan.job.steps):
        raise InputError(f"num_rollout: {start.run} is already at step {step}, past {steps}. Ask for more steps.")
    if config.checkpoint.isdigit() and int(config.checkpoint) < step:
        if not config.destination.resumes_in_place:
            raise InputError(
                f"checkpoint: a new --save folder begins at step {step}, after {config.checkpoint}. To branch from "
                "there, leave out --save-hf and export afterwards."
            )
        Checkpoint.read(start.run, config.checkpoint)  # Fail now if it is missing, not after training.
    return plan, start


async def _run_training(
    plan: Plan, start: Checkpoint | None, carried: Sequence[Path], should_stop: Callable[[], bool]
) -> Path:
    config, state = plan.config, start.state if start else RunState()
    lacks_evaluation = start is not None and _lacks_evaluation(plan, start.run, state.step)
    has_work = state.step < plan.job.steps or lacks_evaluation
    joined = plan.job.joined(config.destination.path, config.load)
    with joined as cluster, config.destination.hold(state.step if start else None) as folder:
        try:
            if _writes_starting_model(plan):
                await on_device(_begin, plan, folder, start, carried)
                plan = plan.with_model_in(folder.path)
            # On Ray, `status` must find a new run while its services start.
            elif not has_work or (config.layout and not folder.holds_a_run):
                _begin(plan, folder, start, carried)
            if has_work:
                assert plan.task.data.train is not None
                data = DataPosition(plan.task.data.train, plan.task.origin, config.rollout_batch_size)
                launch = plan.job.launch_on(cluster, storable(plan.config))
                async with AsyncExitStack() as stack:
                    running = launch(folder.path, should_stop, partial(write_status, folder.path))
                    controller = await stack.enter_async_context(running)
                    if start or plan.backends.engines_start_stale:
                        await controller.restore(state, start.directory if start else None)
                    # These two may be slow, so they run in threads and do not block the heartbeats.
                    mirror = await asyncio.to_thread(stack.enter_context, wandb_log(config, folder.path))
                    if not folder.has_begun:
                        await asyncio.to_thread(_begin, plan, folder, start, carried)
                    controller.on_evaluation = partial(write_evaluation, folder)
                    if lacks_evaluation and (metrics := await controller.evaluate()):
                        folder.amend(state.step, metrics)
                    with Progress(plan.job.steps, start=state.step) as progress:
                        recorder = FolderRecorder(folder, config, plan.job.identity, progress, mirror, data)
                        stack.callback(recorder.close)
                        state = await controller.train(state, plan.job.schedule, recorder)
                del controller, running  # The export below needs the memory.
            else:
                logger.info("The run is complete. To train on, raise --num-rollout.")
        except BaseException:
            if folder.has_begun:
                with suppress(OSError, UsageError):  # On a full disk this fails too. Show the first error.
                    write_run_report(folder.path)
            raise
        write_run_report(folder.path)
        if should_stop():
            is_unsaved = config.allow_data_change and start and state.step == start.step
            changes = ["--allow-data-change"] if is_unsaved else []
            flags = shlex.join(["--load", str(folder.path), *changes, *export_flags(config)])
            logger.info("Stopped after step %d. Continue with %s", state.step, flags)
        elif config.save_hf:
            await on_device(export, plan.models.policy, Checkpoint.read(folder.path, config.checkpoint), config)
        logger.info("Report: %s", folder.path / "report.html")
        return folder.path


def _begin(plan: Plan, folder: RunFolder, start: Checkpoint | None, carried: Sequence[Path]) -> None:
    """Make the first change to the folder. This waits until the models have loaded, so a failed load loses nothing."""
    destination, step = plan.config.destination, start.step if start else None
    if plan.starting_model and _writes_starting_model(plan):
        with plan.starting_model.staged(folder) as staged:
            destination.begin(folder, step, carried)
            folder.move_in(staged, START)
    else:
        destination.begin(folder, step, carried)
    _description(plan).store_for_training(destination, folder, start, finished=step == plan.job.steps)


def _description(plan: Plan) -> RunDescription:
    config = plan.config.with_derived(**plan.starting_model.stored) if plan.starting_model else plan.config
    return RunDescription(storable(config), DERIVED, plan.describe())


async def _run_evaluation(plan: Plan, start: Checkpoint | None, should_stop: Callable[[], bool]) -> Metrics:
    """The metrics go to a run folder only if --save names a new one."""
    config = plan.config
    has_folder = config.save and not config.destination.resumes_in_place
    evaluated: dict[int, Mapping[str, Sequence[Sample]]] = {}
    with config.destination.hold() if has_folder else nullcontext() as folder:
        async with plan.job.running(should_stop) as controller:
            if start:
                await controller.restore(start.state, start.directory)
            controller.on_evaluation = evaluated.__setitem__
            metrics = await controller.evaluate()
        if start and config.save_hf and not should_stop():
            await on_device(export, plan.models.policy, start, config)
        if folder and metrics:
            _description(plan).store_evaluation(folder, start, metrics)
            for step, samples in evaluated.items():
                write_evaluation(folder, step, samples)
            write_run_report(folder.path)
    return metrics


def _run_export(config: TrainConfig) -> str:
    """Returns a description of the export."""
    assert config.load is not None
    model, checkpoint = model_for("actor", config), Checkpoint.read(config.load, config.checkpoint)
    checkpoint.require(Models(policy=model))
    if not config.dry_run:
        export(model, checkpoint, config)
    return f"step {checkpoint.step} of {config.load} to {config.save_hf}"


def _lacks_evaluation(plan: Plan, run: Path, step: int) -> bool:
    """Whether the step's evaluation is missing, because a stop request saves without waiting for it."""
    is_due = step > 0 and bool(plan.task.data.evals) and plan.job.schedule.evaluates_at(step)
    return is_due and not any(eval_scores(row) for row in read_metrics(run) if row["step"] == step)
