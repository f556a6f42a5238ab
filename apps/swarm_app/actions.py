"""One invocation: train, evaluate or export."""

import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from gsp_agents import Actor, Environment, TrainingLoop
from runkit import RunDescription, wandb_log
from swarm_app.config import SwarmConfig
from swarm_app.examiner import Examiner
from swarm_app.layering import DERIVED, storable
from swarm_app.lending import SharedWorlds
from swarm_app.outside import SimulatorError
from swarm_app.outside_training import OutsideSchedule
from swarm_app.report import write_run_report
from swarm_app.saved_run import ACTOR, LOOP, Checkpoint
from swarm_app.training import Schedule
from swarm_sim import TransportConfig

logger = logging.getLogger(__name__)


def starting_point(config: SwarmConfig) -> Checkpoint | None:
    """The checkpoint that this invocation continues, evaluates or exports."""
    return None if config.baseline else Checkpoint.to_load(config)


def fine_tuned(config: SwarmConfig, start: Checkpoint | None) -> Checkpoint | None:
    """The checkpoint whose networks a new run begins with."""
    if config.fine_tune and config.trains and not start:
        return Checkpoint.read(config.fine_tune, config.fine_tune_checkpoint)
    return None


def check_folders(config: SwarmConfig, start: Checkpoint | None) -> list[Path]:
    """Refuse what is in the way of the run's files. Returns the checkpoints that a new folder begins with."""
    if not config.trains:
        return []
    config.destination.check_room(start.step if start else None)
    return start.to_copy(config) if start else []


def restored_loop(actor: Actor, environment: Environment | None, start: Checkpoint | None) -> TrainingLoop | None:
    """A dry run has no outside simulator, and so no loop, but it still loads the actor."""
    loop = TrainingLoop(actor, environment) if environment else None
    if start:
        with start.loading_into(actor.spec):
            if loop:
                loop.restore(start.directory / LOOP)
            actor.restore(start.directory / ACTOR)
    return loop


def run_training(
    config: SwarmConfig,
    loop: TrainingLoop,
    environment: Environment,
    examiner: Examiner,
    plan: dict[str, str],
    start: Checkpoint | None,
    carried: Sequence[Path],
    should_stop: Callable[[], bool],
) -> Path:
    destination, actor, step = config.destination, loop.actor, start.step if start else None
    with destination.hold(step) as folder, wandb_log(config, folder.path) as mirror:
        destination.begin(folder, step, carried)
        schedule = (
            OutsideSchedule(config, loop, examiner, folder, mirror, environment)
            if isinstance(environment, SharedWorlds)
            else Schedule(config, loop, examiner, folder, mirror)
        )
        if schedule.finished:
            logger.info("The run is complete. To train on, raise --num-%ss.", config.length[1])
        description = RunDescription(storable(config), DERIVED, plan)
        description.store_for_training(destination, folder, start, finished=schedule.finished)
        try:
            schedule.run(should_stop)
        except FloatingPointError as error:
            write_run_report(folder.path)
            raise FloatingPointError(
                f"Learning diverged by step {actor.steps}: {error}. Lower the learning rate or --reward-scale, "
                "or set --huber or --max-grad-norm."
            ) from None
        except SimulatorError as error:
            write_run_report(folder.path)
            resume = f"--load {shlex.quote(str(folder.path))}"
            raise SimulatorError(
                f"{str(error).rstrip('.')}. Step {actor.steps} is saved: continue with {resume}"
            ) from None
        write_run_report(folder.path, examiner, actor)
    logger.info("Report: %s", folder.path / "report.html")
    if not schedule.finished:
        logger.info("Stopped after step %d. Continue with --load %s", actor.steps, shlex.quote(str(folder.path)))
    elif config.export_onnx:
        take_policy(actor, Checkpoint.read(folder.path, config.checkpoint))
        export(config, actor)
    return folder.path


def run_evaluation(
    config: SwarmConfig, actor: Actor, examiner: Examiner, start: Checkpoint | None, plan: dict[str, str]
) -> dict[str, float]:
    """The metrics go to a run folder only if --save names a new one."""
    metrics = examiner.score_baseline(config.baseline) if config.baseline else examiner.score(actor)
    if config.save and not config.destination.resumes_in_place:
        with config.destination.hold() as folder:
            description = RunDescription(storable(config), DERIVED, plan)
            description.store_evaluation(folder, start, metrics, baseline=config.baseline)
            write_run_report(folder.path, examiner, actor if start else None)
    return {"step": start.step if start else 0, **metrics}


def take_policy(actor: Actor, checkpoint: Checkpoint) -> None:
    with checkpoint.loading_into(actor.spec):
        actor.restore_policy(checkpoint.directory / ACTOR)


def take_networks(actor: Actor, checkpoint: Checkpoint) -> None:
    with checkpoint.loading_into(actor.spec):
        actor.restore_networks(checkpoint.directory / ACTOR)


def export(config: SwarmConfig, actor: Actor) -> None:
    if folder := config.export_onnx:
        scenario = set(TransportConfig.model_fields) if actor.spec.transport else set()
        actor.export_onnx(folder, task=config.model_dump(mode="json", include=scenario))
        logger.info("ONNX policy: %s", folder)
