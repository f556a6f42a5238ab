"""Shares an external simulator's episodes between training and evaluation."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from gsp_agents.environment import Array, Step
from gsp_agents.evaluation import EpisodeRecorder
from gsp_agents.simulators.external import ExperimentOver, ExternalEnvironment

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _QueuedEvaluation:
    recorder: EpisodeRecorder
    episodes: int
    on_done: Callable[[dict[str, float]], None]
    worlds: Array
    """[worlds]: true where one of its episodes is under way."""

    @property
    def episodes_to_start(self) -> int:
        return self.episodes - len(self.recorder) - int(self.worlds.sum())


class SharedEnvironment:
    """An `Environment` for the training loop that hands whole episodes to evaluations, and hides those from the loop.

    An evaluation gets the next episodes to begin. Taking the next to end would bias it toward short ones.
    """

    def __init__(self, external: ExternalEnvironment, should_stop: Callable[[], bool]) -> None:
        self.spec = external.spec
        self._external, self._should_stop = external, should_stop
        self._evaluations: list[_QueuedEvaluation] = []
        self._between_episodes = np.ones(self.spec.worlds, bool)
        self._awaits_action = np.zeros(self.spec.worlds, bool)
        self._must_interrupt = False

    @property
    def lost_endpoints(self) -> str:
        return self._external.lost_endpoints

    @property
    def has_queued_episodes(self) -> bool:
        """Whether an evaluation has episodes still to begin."""
        return any(evaluation.episodes_to_start for evaluation in self._evaluations)

    def queue_evaluation(
        self, policy: Callable[[Step], Array], episodes: int, on_done: Callable[[dict[str, float]], None]
    ) -> None:
        """`on_done` gets the metrics once the last episode, or the experiment, has ended."""
        count = self.spec.worlds
        self._evaluations.append(
            _QueuedEvaluation(EpisodeRecorder(policy, count), episodes, on_done, np.zeros(count, bool))
        )

    def finish_evaluations(self, idle_policy: Callable[[Step], Array]) -> None:
        """Stops training and runs the evaluations to their end. `idle_policy` plays the episodes that none scores."""
        if len(ids := np.flatnonzero(self._awaits_action)):
            self.send(ids, idle_policy(Step.interruption(self.spec, ids)))
        while self._evaluations:
            if step := self._dispatch():
                self.send(step.world_ids, idle_policy(step))

    def reset(self, seed: int, *, held_out: bool = False) -> None:
        self._must_interrupt = True

    def send(self, world_ids: Array, actions: Array) -> None:
        awaited = self._awaits_action[world_ids]
        self._awaits_action[world_ids] = False
        if awaited.any():
            self._external.send(world_ids[awaited], actions[awaited])

    def receive(self) -> Step:
        if self._must_interrupt:  # After a reset or a restore, the actor's episodes do not continue here.
            self._must_interrupt = False
            return Step.interruption(self.spec, np.arange(self.spec.worlds))
        while not (step := self._dispatch()):
            pass
        return step

    def state(self) -> dict[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        self._must_interrupt = True

    def close(self) -> None:
        self._external.close()

    def _dispatch(self) -> Step | None:
        """Receives a step, acts on the rows that belong to evaluations, and returns the rows for training."""
        if self._should_stop():
            raise InterruptedError("the wait for a simulator was stopped")
        try:
            step = self._external.receive()
        except ExperimentOver:
            for evaluation in list(self._evaluations):
                self._finish(evaluation)
            raise
        ids, ended = step.world_ids, step.ended
        training = np.ones(len(ids), bool)
        for evaluation in list(self._evaluations):
            beginning = ids[training & self._between_episodes[ids] & ~step.interrupted]
            evaluation.worlds[beginning[: evaluation.episodes_to_start]] = True
            if (evaluated := evaluation.worlds[ids]).any():
                self._external.send(ids[evaluated], evaluation.recorder.act(step.rows(evaluated)))
                evaluation.worlds[ids[ended]], training[evaluated] = False, False
            if len(evaluation.recorder) == evaluation.episodes:
                self._finish(evaluation)
        self._between_episodes[ids], self._awaits_action[ids] = ended, training
        return step if training.all() else step.rows(training) if training.any() else None

    def _finish(self, evaluation: _QueuedEvaluation) -> None:
        self._evaluations.remove(evaluation)
        scored = len(evaluation.recorder)
        if scored < evaluation.episodes:
            logger.warning(
                "The experiment ended after %d of an evaluation's %d episodes.", scored, evaluation.episodes
            )
        if scored:
            evaluation.on_done(evaluation.recorder.result().metrics | {"eval/episodes": scored})
