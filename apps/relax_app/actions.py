"""One invocation: train, evaluate or export."""

import asyncio
import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from relax_app.config import RunConfig, TrainConfig
from relax_app.export import export
from relax_app.layering import DERIVED, storable
from relax_app.plan import Plan
from relax_app.recorder import FolderRecorder
from relax_app.report import write_run_report
from relax_app.saved_run import Checkpoint
from relax_app.scores import best_step, eval_rewards
from relax_app.status import write_status
from relax_backends import Models, model_for
from relax_core import Controller, InputError, Metrics, RunState, on_device
from runkit import Progress, RunFolder, UsageError, read_metrics, wandb_log
from runkit.ownership import VIEWS

logger = logging.getLogger(__name__)


def starting_point(plan: Plan) -> Checkpoint | None:
    """The checkpoint that this invocation continues or evaluates, once it is known to fit the plan."""
    config = plan.config
    if config.trains and config.checkpoint.isdigit() and not 0 < int(config.checkpoint) <= plan.job.steps:
        raise InputError(f"checkpoint: the run has steps 1 to {plan.job.steps}, not {config.checkpoint}.")
    if not config.load or (config.trains and not config.destination.has_checkpoint()):
        return None
    checkpoint = Checkpoint.read(config.load, "last" if config.trains else config.checkpoint)
    checkpoint.require(plan.models, plan.task.data)
    if config.trains:
        _check_schedule(plan, checkpoint)
    return checkpoint


def _check_schedule(plan: Plan, start: Checkpoint) -> None:
    config, step = plan.config, start.state.step
    if plan.job.steps < step:
        raise InputError(
            f"num_rollout: {start.run} is already at step {step}, past {plan.job.steps}. Ask for more steps."
        )
    if config.checkpoint.isdigit() and int(config.checkpoint) < step:
        if not config.destination.resumes_in_place:
            raise InputError(f"checkpoint: a new --save folder begins at step {step}, after {config.checkpoint}.")
        Checkpoint.read(start.run, config.checkpoint)  # Found missing now, not after the training.


def check_folder(plan: Plan, start: Checkpoint | None) -> list[Path]:
    """Refuse what training would run into in its folder. Returns the checkpoints that a new folder begins with."""
    destination, step = plan.config.destination, start.state.step if start else None
    destination.check_room(step, plan.job.steps, samples=True, names=VIEWS if plan.config.layout else ())
    best = destination.earlier_best(step, best_step, exported=plan.config.checkpoint == "best")
    return [*best, start.directory] if start else []


async def run_training(
    plan: Plan, start: Checkpoint | None, carried: Sequence[Path], should_stop: Callable[[], bool]
) -> Path:
    config, state = plan.config, start.state if start else RunState()
    lacks_evaluation = start is not None and _lacks_evaluation(plan, start.run, state.step)
    launcher = plan.job.launcher(config.save or config.load or Path("runs"), config.load, storable(config))
    with launcher as launch, config.destination.hold(state.step if start else None) as folder:
        try:
            # On Ray, `status` must find a new run while its services start.
            if (state.step == plan.job.steps and not lacks_evaluation) or (
                plan.config.layout and not folder.holds_a_run
            ):
                _begin(plan, folder, start, carried)
            if state.step < plan.job.steps or lacks_evaluation:
                async with AsyncExitStack() as stack:
                    running = launch(folder.path, should_stop, partial(write_status, folder.path))
                    controller = await stack.enter_async_context(running)
                    if start or plan.backends.engines_start_stale:
                        await controller.restore(state, start.directory if start else None)
                    # In threads, as both may take a while, and heartbeats must go on.
                    mirror = await asyncio.to_thread(stack.enter_context, wandb_log(config, folder.path))
                    if not folder.has_begun:
                        await asyncio.to_thread(_begin, plan, folder, start, carried)
                    if lacks_evaluation:
                        await _complete_evaluation(controller, folder, state.step)
                    with Progress(plan.job.steps, start=state.step) as progress:
                        recorder = FolderRecorder(
                            folder, RunConfig.part_of(config), plan.job.identity, progress, mirror
                        )
                        state = await controller.train(state, plan.job.schedule, recorder)
                del controller, running  # The export below needs the memory.
            else:
                logger.info("The run is complete. To train on, raise --num-rollout.")
        except BaseException:
            if folder.has_begun:
                with suppress(OSError, UsageError):  # The first failure is the one to show, as on a full disk.
                    write_run_report(folder.path)
            raise
        write_run_report(folder.path)
        if should_stop():
            logger.info("Stopped after step %d. Continue with %s", state.step, _resume_flags(config, folder.path))
        elif config.save_hf:
            await on_device(export, plan.models.policy, Checkpoint.read(folder.path, config.checkpoint), config)
        logger.info("Report: %s", folder.path / "report.html")
        return folder.path


def _begin(plan: Plan, folder: RunFolder, start: Checkpoint | None, carried: Sequence[Path]) -> None:
    """The first change to the folder. It waits until the models have loaded, so that a refusal costs nothing."""
    destination, step = plan.config.destination, start.state.step if start else None
    destination.begin(folder, step, carried)
    # With no step left, the folder keeps the settings that its weights were trained with.
    if step != plan.job.steps or not destination.resumes_in_place:
        destination.store_config(folder, storable(plan.config), DERIVED)
        folder.write_plan(plan.describe())
    logger.info("Run folder: %s%s", folder.path, f", resumed after step {step}" if start else "")


async def run_evaluation(plan: Plan, start: Checkpoint | None, should_stop: Callable[[], bool]) -> Metrics:
    """The figures go to a run folder only if --save names a new one."""
    config = plan.config
    if config.save and not config.destination.resumes_in_place:
        with config.destination.hold() as folder:
            if metrics := await _evaluate(plan, start, should_stop):
                weights = {"load": start.run.resolve(), "checkpoint": str(start.state.step)} if start else {}
                folder.start()
                folder.write_config(storable(config).model_copy(update={"eval_only": True, **weights}), DERIVED)
                folder.log(start.state.step if start else 0, metrics)
                folder.write_plan(plan.describe())
                write_run_report(folder.path)
        return metrics
    return await _evaluate(plan, start, should_stop)


def run_export(config: TrainConfig) -> str:
    """Returns what is exported, in words."""
    assert config.load is not None
    assert config.save_hf is not None
    model, checkpoint = model_for("actor", config), Checkpoint.read(config.load, config.checkpoint)
    checkpoint.require(Models(policy=model))
    if not config.dry_run:
        export(model, checkpoint, config)
    return f"step {checkpoint.state.step} of {config.load} to {config.save_hf}"


async def _evaluate(plan: Plan, start: Checkpoint | None, should_stop: Callable[[], bool]) -> Metrics:
    async with plan.job.running(should_stop) as controller:
        if start:
            await controller.restore(start.state, start.directory)
        metrics = await controller.evaluate()
    if start and plan.config.save_hf and not should_stop():
        await on_device(export, plan.models.policy, start, plan.config)
    return metrics


async def _complete_evaluation(controller: Controller, folder: RunFolder, step: int) -> None:
    if metrics := await controller.evaluate():
        folder.amend(step, metrics)


def _lacks_evaluation(plan: Plan, run: Path, step: int) -> bool:
    """A request to stop saves a step without waiting for its evaluation."""
    is_due = step > 0 and bool(plan.task.data.evals) and plan.job.schedule.evaluates_at(step)
    return is_due and not any(eval_rewards(row) for row in read_metrics(run) if row["step"] == step)


def _resume_flags(config: RunConfig, run: Path) -> str:
    flags = ["--load", str(run)]
    if config.save_hf:
        flags += ["--save-hf", str(config.save_hf)]
    if config.checkpoint != "last":
        flags += ["--checkpoint", config.checkpoint]
    return shlex.join(flags)
