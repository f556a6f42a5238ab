"""Scores a policy or a baseline on the held-out starts."""

from collections.abc import Callable

import numpy as np

from gsp_agents import Actor, Step, evaluate
from gsp_agents.environment import Array
from swarm_app.builtin import BuiltinEnvironment
from swarm_app.config import SwarmConfig
from swarm_app.environments import open_environment
from swarm_sim import drive_to_goal

EPISODES_DRAWN = 6


class Examiner:
    """Scoring raises InterruptedError once `should_stop` is true."""

    def __init__(self, config: SwarmConfig, should_stop: Callable[[], bool]) -> None:
        self._config, self._should_stop = config, should_stop
        self.environment = open_environment(config, config.eval_episodes, traced=EPISODES_DRAWN)

    def score(self, actor: Actor) -> dict[str, float]:
        return self._score(actor.team(self._config.eval_episodes))

    def score_baseline(self, name: str) -> dict[str, float]:
        config, spec, rng = self._config, self.environment.spec, np.random.default_rng(self._config.eval_seed)

        def scripted(step: Step) -> Array:
            return drive_to_goal(step.observation, config, continuous=config.continuous)

        def at_random(step: Step) -> Array:
            if spec.action_count:
                return rng.integers(spec.action_count, size=step.alive.shape)
            return rng.uniform(spec.action_low, spec.action_high, (*step.alive.shape, len(spec.action_low)))

        return self._score(scripted if name == "scripted" else at_random)

    def _score(self, policy: Callable[[Step], Array]) -> dict[str, float]:
        environment = self.environment
        result = evaluate(policy, environment, seed=self._config.eval_seed, should_stop=self._should_stop)
        if isinstance(environment, BuiltinEnvironment) and result.successes is not None:
            blocked = np.array([environment.simulator.layout(world).blocked for world in range(len(result.steps))])
            if blocked.any():
                rate = float(result.successes[blocked].mean())
                return result.metrics | {"eval/success_rate_blocked": rate, "eval/blocked_starts": int(blocked.sum())}
        return result.metrics
