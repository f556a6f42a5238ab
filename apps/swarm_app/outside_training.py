"""Training in an outside simulator, which may fail or end its experiment at any tick."""

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial

from gsp_agents import StepError, TrainingLoop
from runkit import RunFolder, read_metrics
from swarm_app.config import SwarmConfig
from swarm_app.examiner import Examiner
from swarm_app.lending import SharedWorlds
from swarm_app.outside import ExperimentOver, SimulatorError
from swarm_app.training import Mirror, Schedule

logger = logging.getLogger(__name__)


class OutsideSchedule(Schedule):
    """A copy of each checkpoint's policy is evaluated beside training, and its figures join that row later."""

    def __init__(
        self,
        config: SwarmConfig,
        loop: TrainingLoop,
        examiner: Examiner,
        folder: RunFolder,
        mirror: Mirror,
        worlds: SharedWorlds,
    ) -> None:
        super().__init__(config, loop, examiner, folder, mirror)
        self._worlds = worlds
        self._experiment_over = False

    @property
    def finished(self) -> bool:
        return self._experiment_over or super().finished

    def run(self, should_stop: Callable[[], bool]) -> None:
        try:
            super().run(should_stop)
            if self.finished:
                self._evaluate_the_end()
        except InterruptedError:
            logger.info("The last evaluation was cut short. --load runs it again.")
        except ExperimentOver:
            self._experiment_over = True
            logger.info("The simulator ended its experiment, after %d training episodes.", self._loop.episodes)
            self._close_the_record()
        except (SimulatorError, StepError) as error:
            self._close_the_record()
            raise SimulatorError(str(error)) from None

    def _scores(self) -> dict[str, float]:
        return {}

    def _checkpoint(self) -> None:
        self._save()
        if not self._worlds.is_booked:
            self._book_evaluation()

    def _evaluate_the_end(self) -> None:
        actor = self._loop.actor
        if actor.steps not in self._awaiting_scores and "eval/return" not in read_metrics(self._folder.path)[-1]:
            self._book_evaluation()
        if self._awaiting_scores:
            self._worlds.finish_loans(actor.team())

    def _book_evaluation(self) -> None:
        if episodes := self._config.episodes_evaluated:
            actor = self._loop.actor
            self._awaiting_scores.add(actor.steps)
            self._worlds.lend(deepcopy(actor.team()), episodes, partial(self._record, actor.steps))

    def _record(self, step: int, figures: dict[str, float]) -> None:
        self._awaiting_scores.remove(step)
        self._folder.amend(step, figures)
        self._mirror(step, figures)
        logger.info("step %d  %s", step, "  ".join(f"{name} {value:.5g}" for name, value in figures.items()))

    def _close_the_record(self) -> None:
        if (steps := self._loop.actor.steps) != self._logged:
            self._log(steps, self._loop.take_metrics())
        self._keep_progress()
