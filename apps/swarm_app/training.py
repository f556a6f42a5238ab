"""Training into a run folder: metrics, evaluations and checkpoints at their intervals."""

import time
from collections.abc import Callable

from gsp_agents import TrainingLoop
from runkit import Progress, RunFolder
from swarm_app.config import SwarmConfig
from swarm_app.examiner import Examiner
from swarm_app.saved_run import ACTOR, LOOP, best_step

_SHOWN = ("train/return", "train/success_rate", "eval/return", "eval/success_rate", "gsp/r2")


class Schedule:
    def __init__(self, config: SwarmConfig, loop: TrainingLoop, examiner: Examiner, folder: RunFolder) -> None:
        self._config, self._loop, self._examiner, self._folder = config, loop, examiner, folder
        self._total, self._unit = config.length

    @property
    def finished(self) -> bool:
        return self._done >= self._total

    def run(self, should_stop: Callable[[], bool]) -> None:
        config, loop, actor = self._config, self._loop, self._loop.actor
        with Progress(self._total, start=self._done, unit=self._unit) as progress:
            while not self.finished:
                began, steps_before = time.perf_counter(), actor.steps
                next_evaluation = _next_multiple(actor.steps, config.eval_interval)
                next_row = min(_next_multiple(actor.steps, config.log_interval), next_evaluation)
                loop.run(next_row, lambda: self.finished or should_stop())
                evaluates = self.finished or actor.steps >= next_evaluation
                if evaluates or actor.steps >= next_row:
                    speed = (actor.steps - steps_before) * actor.spec.robots / (time.perf_counter() - began)
                    row = loop.take_metrics() | {"perf/robot_steps_per_second": speed}
                    row |= self._examiner.score(actor) if evaluates else {}
                    self._folder.log(actor.steps, row)
                    progress.update(min(self._done, self._total), {key: row[key] for key in _SHOWN if key in row})
                stops = should_stop()
                if evaluates or stops:
                    self._save()
                if stops:
                    return

    @property
    def _done(self) -> int:
        return self._loop.actor.steps if self._unit == "step" else self._loop.episodes

    def _save(self) -> None:
        checkpoints = self._folder.checkpoints
        with checkpoints.writing(self._loop.actor.steps, {}) as directory:
            self._loop.actor.save(directory / ACTOR)
            self._loop.save(directory / LOOP)
        best = best_step(self._folder.path, checkpoints.steps())
        checkpoints.prune(self._config.keep_checkpoints, protect=[] if best is None else [best])


def _next_multiple(steps: int, interval: int) -> int:
    return (steps // interval + 1) * interval
