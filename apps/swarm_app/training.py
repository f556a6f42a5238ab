"""Training into a run folder: metrics, evaluations and checkpoints at their intervals."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from gsp_agents import TrainingLoop
from runkit import Progress, RunFolder, read_metrics
from swarm_app.config import SwarmConfig
from swarm_app.custom import load_callbacks
from swarm_app.examiner import Examiner
from swarm_app.saved_run import ACTOR, LOOP, best_step

Mirror = Callable[[int, Mapping[str, float]], None]

_SHOWN = ("train/return", "train/success_rate", "eval/return", "eval/success_rate", "gsp/r2")


class Schedule:
    def __init__(
        self, config: SwarmConfig, loop: TrainingLoop, examiner: Examiner, folder: RunFolder, mirror: Mirror
    ) -> None:
        self._config, self._loop, self._examiner, self._folder = config, loop, examiner, folder
        self._total, self._unit = config.length
        rows = read_metrics(folder.path)
        # What is due follows from the rows, so that a resumed run makes up for an evaluation that was stopped.
        self._logged: int | None = rows[-1]["step"] if rows else None
        self._awaiting_scores: set[int] = set()
        """Checkpoints that may yet turn out to be the best."""
        self._callbacks, self._called_off = load_callbacks(config), False
        self._mirror = mirror

    @property
    def finished(self) -> bool:
        return self._trained and self._logged == self._loop.actor.steps

    def run(self, should_stop: Callable[[], bool]) -> None:
        try:
            if self._logged is None:
                self._log(0, self._scores())
            with Progress(self._total, start=min(self._done, self._total), unit=self._unit) as progress:
                while not self.finished:
                    row = self._advance(should_stop)
                    progress.update(min(self._done, self._total), {key: row[key] for key in _SHOWN if key in row})
        except InterruptedError:
            self._keep_progress()

    def _scores(self) -> dict[str, float]:
        return self._examiner.score(self._loop.actor)

    def _checkpoint(self) -> None:
        """Follows each of the rows that `_scores` is for."""
        self._save()

    def _keep_progress(self) -> None:
        if self._logged is not None and self._loop.actor.steps not in self._folder.checkpoints.steps():
            self._save()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """For what runs between steps, and so leaves the training whole if it fails or calls `sys.exit`."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not isinstance(error, FloatingPointError):  # A policy that has diverged is not worth going on from.
                self._keep_progress()
            raise

    def _advance(self, should_stop: Callable[[], bool]) -> dict[str, float]:
        """Train up to the next row, and log it."""
        config, loop, actor = self._config, self._loop, self._loop.actor
        began, steps_before = time.perf_counter(), actor.steps
        next_evaluation = _next_multiple(self._logged or 0, config.eval_interval)
        next_row = min(_next_multiple(self._logged or 0, config.log_interval), next_evaluation)
        loop.run(next_row, lambda: self._trained or should_stop())
        if should_stop():
            raise InterruptedError
        speed = (actor.steps - steps_before) * actor.spec.robots / (time.perf_counter() - began)
        evaluates = self._trained or actor.steps >= next_evaluation
        with self._saving_on_failure():
            scores = self._scores() if evaluates else {}
        row = loop.take_metrics() | ({"perf/robot_steps_per_second": speed} if speed else {}) | scores
        with self._saving_on_failure():
            answers = [callback(actor, row, self._folder.path) for callback in self._callbacks]
        self._called_off = any(answers)
        if self._called_off and not evaluates:
            row |= self._scores()
        self._log(actor.steps, row)
        if evaluates or self._called_off:
            self._checkpoint()
        return row

    def _log(self, step: int, row: dict[str, float]) -> None:
        self._folder.log(step, row)
        self._mirror(step, row)
        self._logged = step

    @property
    def _trained(self) -> bool:
        return self._done >= self._total or self._called_off

    @property
    def _done(self) -> int:
        return self._loop.actor.steps if self._unit == "step" else self._loop.episodes

    def _save(self) -> None:
        checkpoints = self._folder.checkpoints
        with checkpoints.writing(self._loop.actor.steps, {}) as directory:
            self._loop.actor.save(directory / ACTOR)
            self._loop.save(directory / LOOP)
        best = best_step(self._folder.path, checkpoints.steps())
        checkpoints.prune(
            self._config.keep_checkpoints, protect=self._awaiting_scores | (set() if best is None else {best})
        )


def _next_multiple(steps: int, interval: int) -> int:
    return (steps // interval + 1) * interval
