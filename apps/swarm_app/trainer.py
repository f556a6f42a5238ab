"""Training into a run folder: metrics, evaluations and checkpoints at their intervals."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from statistics import fmean
from typing import cast

from gsp_agents import Evaluator, ExperimentOver, SharedEnvironment, SimulatorError, StepError, TrainingLoop
from runkit import Progress, RunFolder, read_metrics
from swarm_app.checkpoint import ACTOR, LOOP, Checkpoint
from swarm_app.config import SwarmConfig
from swarm_app.user_code import load_callbacks

logger = logging.getLogger(__name__)

Mirror = Callable[[int, Mapping[str, float]], None]

_SHOWN = ("train/return", "train/success_rate", "eval/return", "eval/success_rate", "gsp/r2")


class Trainer:
    """Runs the training loop in stretches. After each it logs a row, and evaluates and saves if that is due."""

    def __init__(
        self, config: SwarmConfig, loop: TrainingLoop, evaluator: Evaluator, folder: RunFolder, mirror: Mirror
    ) -> None:
        self._config, self._loop, self._evaluator, self._folder = config, loop, evaluator, folder
        self._total, self._unit = config.length
        rows = read_metrics(folder.path)
        # The next row is derived from the last one logged, so a resumed run repeats an interrupted evaluation.
        self._last_logged_step: int | None = rows[-1]["step"] if rows else None
        self._awaiting_scores: set[int] = set()
        """Steps whose evaluation is still running. Their checkpoints are kept, as one may be the best."""
        self._callbacks, self._stopped_by_callback = load_callbacks(config), False
        self._mirror = mirror

    @property
    def finished(self) -> bool:
        return self._is_done and self._last_logged_step == self._loop.actor.steps

    def run(self, should_stop: Callable[[], bool]) -> None:
        try:
            if self._last_logged_step is None:
                self._log(0, self._scores())
            with Progress(self._total, start=min(self._progress, self._total), unit=self._unit) as progress:
                while not self.finished:
                    row = self._advance(should_stop)
                    progress.update(min(self._progress, self._total), {key: row[key] for key in _SHOWN if key in row})
        except InterruptedError:
            self._save_if_unsaved()

    def _scores(self) -> dict[str, float]:
        return self._evaluator.score(self._loop.actor)

    def _checkpoint(self) -> None:
        """Called after each evaluation's row is logged."""
        self._save()

    def _save_if_unsaved(self) -> None:
        if self._last_logged_step is not None and self._loop.actor.steps not in self._folder.checkpoints.steps():
            self._save()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Wraps code that runs between steps. The training state is still valid if it fails, so it is saved."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not isinstance(error, FloatingPointError):  # A diverged policy must not replace a good checkpoint.
                self._save_if_unsaved()
            raise

    def _advance(self, should_stop: Callable[[], bool]) -> dict[str, float]:
        """Train up to the next row, and log it."""
        config, loop, actor = self._config, self._loop, self._loop.actor
        began, steps_before = time.perf_counter(), actor.steps
        next_evaluation = _next_multiple(self._last_logged_step or 0, config.eval_interval)
        next_row = min(_next_multiple(self._last_logged_step or 0, config.log_interval), next_evaluation)
        loop.run(next_row, lambda: self._is_done or should_stop())
        if should_stop():
            raise InterruptedError
        robots = fmean(config.team_sizes) if len(config.team_sizes) > 1 else actor.spec.robots
        speed = (actor.steps - steps_before) * robots / (time.perf_counter() - began)
        evaluates = self._is_done or actor.steps >= next_evaluation
        with self._saving_on_failure():
            scores = self._scores() if evaluates else {}
        row = loop.take_metrics() | ({"perf/robot_steps_per_second": speed} if speed else {}) | scores
        with self._saving_on_failure():
            stop_requests = [callback(actor, row, self._folder.path) for callback in self._callbacks]
        self._stopped_by_callback = any(stop_requests)
        if self._stopped_by_callback and not evaluates:
            row |= self._scores()
        self._log(actor.steps, row)
        if evaluates or self._stopped_by_callback:
            self._checkpoint()
        return row

    def _log(self, step: int, row: dict[str, float]) -> None:
        self._folder.log(step, row)
        self._mirror(step, row)
        self._last_logged_step = step

    @property
    def _is_done(self) -> bool:
        return self._progress >= self._total or self._stopped_by_callback

    @property
    def _progress(self) -> int:
        return self._loop.actor.steps if self._unit == "step" else self._loop.episodes

    def _save(self) -> None:
        checkpoints = self._folder.checkpoints
        with checkpoints.writing(self._loop.actor.steps, {}) as directory:
            self._loop.actor.save(directory / ACTOR)
            self._loop.save(directory / LOOP)
        best = Checkpoint.best_step(self._folder.path, checkpoints.steps())
        checkpoints.prune(
            self._config.keep_checkpoints, protect=self._awaiting_scores | (set() if best is None else {best})
        )


class ExternalTrainer(Trainer):
    """For an external simulator, which may fail or end its experiment at any tick.

    A copy of each checkpoint's policy is evaluated alongside training. Its metrics are added to that row later.
    """

    _experiment_over = False

    @property
    def _environment(self) -> SharedEnvironment:
        return cast(SharedEnvironment, self._evaluator.environment)

    @property
    def finished(self) -> bool:
        return self._experiment_over or super().finished

    def run(self, should_stop: Callable[[], bool]) -> None:
        try:
            super().run(should_stop)
            if self.finished:
                self._evaluate_final_policy()
        except InterruptedError:
            logger.info("The last evaluation was cut short. --load runs it again.")
        except ExperimentOver:
            self._experiment_over = True
            logger.info("The simulator ended its experiment, after %d training episodes.", self._loop.episodes)
            self._log_and_save()
        except (SimulatorError, StepError) as error:
            self._log_and_save()
            raise SimulatorError(str(error)) from None

    def _scores(self) -> dict[str, float]:
        return {}

    def _checkpoint(self) -> None:
        self._save()
        if not self._environment.has_queued_episodes:
            self._queue_evaluation()

    def _evaluate_final_policy(self) -> None:
        actor = self._loop.actor
        if actor.steps not in self._awaiting_scores and "eval/return" not in read_metrics(self._folder.path)[-1]:
            self._queue_evaluation()
        if self._awaiting_scores:
            self._environment.finish_evaluations(actor.team())

    def _queue_evaluation(self) -> None:
        if episodes := self._config.episodes_evaluated:
            actor = self._loop.actor
            self._awaiting_scores.add(actor.steps)
            self._environment.queue_evaluation(deepcopy(actor.team()), episodes, partial(self._record, actor.steps))

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        self._awaiting_scores.remove(step)
        self._folder.amend(step, metrics)
        self._mirror(step, metrics)
        logger.info("step %d  %s", step, "  ".join(f"{name} {value:.5g}" for name, value in metrics.items()))

    def _log_and_save(self) -> None:
        if (steps := self._loop.actor.steps) != self._last_logged_step:
            self._log(steps, self._loop.take_metrics())
        self._save_if_unsaved()


def _next_multiple(steps: int, interval: int) -> int:
    return (steps // interval + 1) * interval
