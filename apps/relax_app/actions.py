"""One invocation: train, evaluate or export."""

import logging
from collections.abc import Callable
from pathlib import Path
from time import strftime

from relax_app.config import RunConfig, TrainConfig
from relax_app.export import export
from relax_app.layering import storable
from relax_app.plan import Plan
from relax_app.recorder import FolderRecorder
from relax_app.report import write_run_report
from relax_app.saved_run import Checkpoint
from relax_app.wiring import build_controller
from relax_backends import ModelConfig, inspect_model
from relax_core import InputError
from relax_core.controller import RunState, Schedule
from relax_core.device import on_device
from relax_core.metrics import Metrics
from runkit import Checkpoints, Progress, RunFolder

logger = logging.getLogger(__name__)


def starting_point(plan: Plan) -> Checkpoint | None:
    """The checkpoint that this invocation continues or evaluates, once it is known to fit the plan."""
    config = plan.config
    if config.trains and config.checkpoint.isdigit() and not 0 < int(config.checkpoint) <= plan.steps:
        raise InputError(f"checkpoint: the run has steps 1 to {plan.steps}, not {config.checkpoint}.")
    if not config.load or (config.trains and not Checkpoints(config.load).steps()):
        return None
    checkpoint = Checkpoint.read(config.load, "last" if config.trains else config.checkpoint)
    checkpoint.require(plan.identity)
    return checkpoint


async def run_training(plan: Plan, start: Checkpoint | None, should_stop: Callable[[], bool]) -> Path:
    config, state = plan.config, start.state if start else RunState()
    schedule = Schedule(
        steps=plan.steps, eval_first=not config.skip_eval_before_train, eval_interval=config.eval_interval
    )
    with _open_folder(config) as folder:
        if start and start.run.resolve() != folder.path.resolve():
            start.copy_into(folder)
        folder.write_config(storable(config))
        folder.rewind(state.step if start else None)
        logger.info("Run folder: %s%s", folder.path, f", resumed after step {state.step}" if start else "")
        try:
            if state.step < plan.steps:
                controller = build_controller(plan, should_stop)
                async with controller.running():
                    if start:
                        await controller.restore(state, start.directory)
                    with Progress(plan.steps, start=state.step) as progress:
                        recorder = FolderRecorder(folder, RunConfig.part_of(config), plan.identity, progress)
                        state = await controller.train(state, schedule, recorder)
                del controller  # The export below needs the memory.
        finally:
            write_run_report(folder.path, plan.describe())
        if state.step < plan.steps:
            logger.info("Stopped after step %d. Continue with --load %s", state.step, folder.path)
        elif config.save_hf:
            await on_device(export, plan.model, Checkpoint.read(folder.path, config.checkpoint), config.save_hf)
        logger.info("Report: %s", folder.path / "report.html")
        return folder.path


async def run_evaluation(plan: Plan, start: Checkpoint | None, should_stop: Callable[[], bool]) -> Metrics:
    """The figures go to a run folder only if --save names a new one."""
    config = plan.config
    if config.save and not _resumes_in_place(config):
        with _open_folder(config) as folder:
            metrics = await _evaluate(plan, start, should_stop)
            folder.write_config(storable(config).model_copy(update={"eval_only": True}))
            folder.log(start.state.step if start else 0, metrics)
            write_run_report(folder.path, plan.describe())
        return metrics
    return await _evaluate(plan, start, should_stop)


def run_export(config: TrainConfig) -> None:
    assert config.load is not None
    assert config.save_hf is not None
    model, checkpoint = inspect_model(ModelConfig.part_of(config)), Checkpoint.read(config.load, config.checkpoint)
    checkpoint.require({"model": model.fingerprint})
    if not config.dry_run:
        export(model, checkpoint, config.save_hf)


async def _evaluate(plan: Plan, start: Checkpoint | None, should_stop: Callable[[], bool]) -> Metrics:
    controller = build_controller(plan, should_stop, start.directory if start else None)
    async with controller.running():
        metrics = await controller.evaluate()
    if start and plan.config.save_hf and not should_stop():
        await on_device(export, plan.model, start, plan.config.save_hf)
    return metrics


def _resumes_in_place(config: RunConfig) -> bool:
    if config.load is None or not (config.load / "config.yaml").exists():
        return False
    return config.save is None or config.save.resolve() == config.load.resolve()


def _open_folder(config: RunConfig) -> RunFolder:
    if _resumes_in_place(config):
        assert config.load is not None
        return RunFolder.open(config.load)
    return RunFolder.create(config.save or Path("runs", strftime("llm-%Y%m%d-%H%M%S")), overwrite=config.overwrite)
