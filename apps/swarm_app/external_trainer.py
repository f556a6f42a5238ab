"""Training in an external simulator, which may fail or end its experiment at any tick."""

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import cast

from gsp_agents import ExperimentOver, SharedEnvironment, SimulatorError, StepError
from runkit import read_metrics
from swarm_app.trainer import Trainer

logger = logging.getLogger(__name__)


class ExternalTrainer(Trainer):
    """A copy of each checkpoint's policy is evaluated alongside training. Its metrics are added to that row later."""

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
