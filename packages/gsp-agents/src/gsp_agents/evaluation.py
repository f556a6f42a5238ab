"""Scoring a policy on whole episodes."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gsp_agents.environment import Array, Environment, Step, StepError, check_step
from gsp_agents.targets import Horizon, MissingLabelError, Target
from gsp_agents.team import Team


@dataclass(frozen=True)
class Evaluation:
    """Arrays are [episodes], in the order of their worlds."""

    returns: Array
    """The sum over steps of the working robots' mean reward."""
    steps: Array
    successes: Array | None
    prediction: dict[str, float] = field(default_factory=dict)

    @property
    def metrics(self) -> dict[str, float]:
        success = {} if self.successes is None else {"eval/success_rate": float(self.successes.mean())}
        means = {"eval/return": float(self.returns.mean()), "eval/steps": float(self.steps.mean())}
        return success | means | self.prediction


def evaluate(
    policy: Callable[[Step], Array],
    environment: Environment,
    *,
    seed: int = 0,
    should_stop: Callable[[], bool] = lambda: False,
) -> Evaluation:
    """`policy` is an actor's `team(worlds)`, or any function from a step to its actions.

    Raises InterruptedError once `should_stop` is true.
    """
    recorder = EpisodeRecorder(policy, environment.spec.worlds)
    environment.reset(seed, held_out=True)
    waiting = np.zeros(environment.spec.worlds, bool)
    while len(recorder) < environment.spec.worlds:
        if should_stop():
            raise InterruptedError("the evaluation was stopped")
        step = environment.receive()
        actions, running = recorder.act(step), ~(step.terminated | step.truncated)
        if (waiting[step.world_ids] & ~step.interrupted).any():
            raise StepError("receive returned a world that was sent no action. Such a world must wait")
        waiting[step.world_ids] = ~running
        environment.send(step.world_ids[running], actions[running])
    return recorder.result()


class EpisodeRecorder:
    """Runs a policy and records the episodes that it finishes. It must see each of them from its first row."""

    def __init__(self, policy: Callable[[Step], Array], worlds: int) -> None:
        if isinstance(policy, Team) and len(policy.states) < worlds:
            raise ValueError(
                f"the team has {len(policy.states)} world(s) and the environment {worlds}: use team({worlds})"
            )
        self._policy = policy
        self._score = _PredictionScore(policy, policy.target) if isinstance(policy, Team) and policy.target else None
        self._returns, self._steps = np.zeros(worlds), np.full(worlds, -1)
        self._has_goal = False
        self._finished: list[tuple[int, float, int, bool]] = []

    def __len__(self) -> int:
        return len(self._finished)

    def act(self, step: Step) -> Array:
        """The policy's actions. An episode that is interrupted does not count."""
        ids, returns, steps = step.world_ids, self._returns, self._steps
        if isinstance(self._policy, Team):  # The score reads the step before the team has checked it.
            check_step(step, self._policy.policy.spec, len(self._policy.states))
        returns[ids] += step.team_reward
        steps[ids] += 1
        if self._score:
            try:
                self._score.add(step)
            except MissingLabelError:  # A policy needs no label to act, so only its R² is lost.
                self._score = None
        self._has_goal |= step.success is not None
        for row in np.flatnonzero(step.ended):
            world = ids[row]
            if not step.interrupted[row]:
                success = step.success is not None and bool(step.success[row])
                self._finished.append((world, returns[world], steps[world], success))
            returns[world], steps[world] = 0, -1
        return self._policy(step)

    def result(self) -> Evaluation:
        _, returns, steps, successes = map(np.array, zip(*sorted(self._finished), strict=True))
        prediction = self._score.metrics() if self._score else {}
        return Evaluation(returns, steps, successes if self._has_goal else None, prediction)


class _PredictionScore:
    """R² of the robots' predictions, and of a baseline that repeats the previous tick's true value."""

    def __init__(self, team: Team, target: Target) -> None:
        self._team, self._target = team, target
        worlds, robots, size = team.predictions.shape
        self._streams = np.arange(worlds * robots).reshape(worlds, robots)
        self._horizon = Horizon(team.policy.config.gsp_horizon, worlds * robots, 2 * size, size)
        self._previous = np.zeros_like(team.predictions)
        self._was_working = np.zeros((worlds, robots), bool)
        self._rows: list[Array] = []

    def add(self, step: Step) -> None:
        """Call it before the team sees `step`, while the team still holds the predictions that `step` labels."""
        ids, streams = step.world_ids, self._streams[step.world_ids]
        labelled = step.working & self._was_working[ids]
        self._horizon.cut(streams[~labelled])
        estimates = np.dstack([self._team.predictions[ids], self._previous[ids]])[labelled]
        ended = step.ended[labelled.nonzero()[0]]
        _, estimates, label = self._horizon.add(
            streams[labelled], estimates, self._target.label(step)[labelled], ended
        )
        self._rows.append(np.hstack([label, estimates]))
        self._previous[ids], self._was_working[ids] = self._target.latest(step), step.acting

    def metrics(self) -> dict[str, float]:
        label, predicted, previous = np.hsplit(np.concatenate(self._rows, dtype=np.float64), 3)
        if not label.size or not (variance := label.var(axis=0).mean()):  # R² is undefined for a constant label.
            return {}
        estimates = {"gsp/r2": predicted, "gsp/r2_previous_tick": previous}
        scores = {name: float(1 - np.mean((label - estimate) ** 2) / variance) for name, estimate in estimates.items()}
        variances = {"gsp/label_std": variance, "gsp/prediction_std": predicted.var(axis=0).mean()}
        bound = self._team.policy.config.gsp_min_max_action
        return scores | {name: float(bound * np.sqrt(value)) for name, value in variances.items()}
