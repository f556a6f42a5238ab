"""One held-out episode in each world."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gsp_agents.environment import Array, Environment, Step
from gsp_agents.predictor_training import unit_label
from gsp_agents.team import Team


@dataclass(frozen=True)
class Evaluation:
    """Arrays are [worlds]."""

    returns: Array
    """The mean over a world's robots."""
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
    worlds = environment.spec.worlds
    returns, steps, successes = np.zeros(worlds), np.full(worlds, -1), None
    running = np.ones(worlds, bool)
    if isinstance(policy, Team) and len(policy.states) < worlds:
        raise ValueError(
            f"the team has {len(policy.states)} world(s) and the environment {worlds}: use team({worlds})"
        )
    score = _PredictionScore(policy) if isinstance(policy, Team) and policy.policy.config.gsp else None
    environment.reset(seed, held_out=True)
    while running.any():
        if should_stop():
            raise InterruptedError("the evaluation was stopped")
        step = environment.receive()
        ids = step.world_ids
        returns[ids] += step.reward.mean(axis=1)
        steps[ids] += 1
        if score:
            score.add(step, has_acted=steps[ids] > 0)
        if step.success is not None:
            successes = np.zeros(worlds, bool) if successes is None else successes
            successes[ids] = np.logical_and(step.success, step.terminated | step.truncated)
        actions = policy(step)
        returns[ids[step.interrupted]], steps[ids[step.interrupted]] = 0, -1  # That world starts again.
        running[ids] = ~(step.terminated | step.truncated)
        environment.send(ids[running[ids]], actions[running[ids]])
    return Evaluation(returns, steps, successes, score.metrics() if score else {})


class _PredictionScore:
    """R² over every working robot's predictions, beside that of repeating the previous tick's true value."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._previous = np.zeros(len(team.predictions), np.float32)
        self._rows: list[Array] = []

    def add(self, step: Step, has_acted: Array) -> None:
        """Before the team sees `step`, while it still holds the predictions that `step` settles."""
        assert step.label is not None
        assert step.latest_label is not None
        config, ids = self._team.policy.config, step.world_ids
        worlds, robots = (step.working & has_acted[:, None]).nonzero()
        label = unit_label(config, step.label[worlds])
        self._rows.append(np.stack([label, self._team.predictions[ids[worlds], robots], self._previous[ids[worlds]]]))
        self._previous[ids] = unit_label(config, step.latest_label)

    def metrics(self) -> dict[str, float]:
        label, predicted, previous = np.concatenate(self._rows, axis=1, dtype=np.float64)
        if not label.size or not label.var():  # A payload that never turns leaves nothing to explain.
            return {}
        guesses = {"gsp/r2": predicted, "gsp/r2_previous_tick": previous}
        scores = {name: float(1 - np.mean((label - guess) ** 2) / label.var()) for name, guess in guesses.items()}
        bound = self._team.policy.config.gsp_min_max_action
        return scores | {"gsp/label_std": bound * label.std(), "gsp/prediction_std": bound * predicted.std()}
