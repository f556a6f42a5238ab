"""The two modes that run a simulator: train and evaluate."""

import logging
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from gsp_agents import Actor, Evaluator, SimulatorError, TrainingLoop
from runkit import RunDescription, wandb_log
from swarm_app.checkpoint import Checkpoint
from swarm_app.config import SwarmConfig
from swarm_app.exports import export
from swarm_app.layering import DERIVED, storable
from swarm_app.report import write_run_report
from swarm_app.trainer import ExternalTrainer, Trainer

logger = logging.getLogger(__name__)


def run_training(
    config: SwarmConfig,
    loop: TrainingLoop,
    evaluator: Evaluator,
    plan: dict[str, str],
    start: Checkpoint | None,
    to_copy: Sequence[Path],
    should_stop: Callable[[], bool],
) -> Path:
    destination, actor, step = config.destination, loop.actor, start.step if start else None
    with destination.hold(step) as folder, wandb_log(config, folder.path) as mirror:
        destination.begin(folder, step, to_copy)
        trainer = (ExternalTrainer if config.is_external else Trainer)(config, loop, evaluator, folder, mirror)
        if trainer.finished:
            logger.info("The run is complete. To train on, raise --num-%ss.", config.length[1])
        description = RunDescription(storable(config), DERIVED, plan)
        description.store_for_training(destination, folder, start, finished=trainer.finished)
        try:
            trainer.run(should_stop)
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
        write_run_report(folder.path, evaluator, actor)
    logger.info("Report: %s", folder.path / "report.html")
    if not trainer.finished:
        logger.info("Stopped after step %d. Continue with --load %s", actor.steps, shlex.quote(str(folder.path)))
    elif config.exports:
        Checkpoint.read(folder.path, config.checkpoint).load_policy(actor)
        export(config, actor)
    return folder.path


def run_evaluation(
    config: SwarmConfig, actor: Actor, evaluator: Evaluator, start: Checkpoint | None, plan: dict[str, str]
) -> dict[str, float]:
    """The metrics go to a run folder only if --save names a new one."""
    metrics = evaluator.score_baseline(config.baseline) if config.baseline else evaluator.score(actor)
    if config.save and not config.destination.resumes_in_place:
        with config.destination.hold() as folder:
            description = RunDescription(storable(config), DERIVED, plan)
            description.store_evaluation(folder, start, metrics, baseline=config.baseline)
            write_run_report(folder.path, evaluator, actor if start else None)
    return {"step": start.step if start else 0, **metrics}
