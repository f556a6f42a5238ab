"""Scores a policy or a baseline on the held-out starts."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import get_args

import numpy as np

from gsp_agents import Actor, Step, evaluate
from gsp_agents.actions import random_policy
from gsp_agents.environment import Array
from gsp_agents.team import Ablation
from swarm_app.builtin import BuiltinEnvironment
from swarm_app.config import SwarmConfig
from swarm_app.environments import open_environment
from swarm_app.lending import SharedWorlds
from swarm_app.outside import ExperimentOver, SimulatorError
from swarm_sim import drive_to_goal

EPISODES_DRAWN = 6
_ABLATED = ("eval/success_rate", "eval/return")


class Examiner:
    """Borrows the `shared` worlds, or else opens its own. Scoring raises InterruptedError once told to stop."""

    def __init__(
        self, config: SwarmConfig, should_stop: Callable[[], bool], shared: SharedWorlds | None = None
    ) -> None:
        self._config, self._should_stop = config, should_stop
        self.environment = shared or open_environment(config, config.episodes_evaluated, traced=EPISODES_DRAWN)

    def score(self, actor: Actor) -> dict[str, float]:
        config, spec = self._config, self.environment.spec
        team = partial(actor.team, spec.worlds, seed=config.eval_seed)
        extra: dict[str, float] = {}
        # These come first, so that the traces which stay are those of the policy as it is.
        for ablation in get_args(Ablation) if config.eval_ablations and config.gsp else ():
            scores = self._score(partial(team, ablation=ablation))
            extra |= {f"{name}_{ablation}": scores[name] for name in _ABLATED if name in scores}
        if spec.transport or config.gsp:
            extra["eval/bytes_heard"] = actor.bytes_heard / config.action_repeat
        return self._score(team) | extra

    def score_baseline(self, name: str) -> dict[str, float]:
        config = self._config
        at_random = random_policy(self.environment.spec, config.eval_seed)

        def scripted(step: Step) -> Array:
            return drive_to_goal(step.observation, config, continuous=config.continuous)

        return self._score(lambda: scripted if name == "scripted" else at_random)

    def _score(self, new_policy: Callable[[], Callable[[Step], Array]]) -> dict[str, float]:
        environment = self.environment
        if isinstance(environment, SharedWorlds):
            figures: dict[str, float] = {}
            environment.lend(new_policy(), self._config.episodes_evaluated, figures.update)
            with suppress(ExperimentOver):
                environment.finish_loans(new_policy())
            if not figures:
                raise SimulatorError("The simulator ended its experiment before one whole episode.")
            return figures
        result = evaluate(new_policy(), environment, seed=self._config.eval_seed, should_stop=self._should_stop)
        if isinstance(environment, BuiltinEnvironment) and result.successes is not None:
            blocked = np.array([environment.simulator.layout(world).blocked for world in range(len(result.steps))])
            if blocked.any():
                rate = float(result.successes[blocked].mean())
                return result.metrics | {"eval/success_rate_blocked": rate, "eval/blocked_starts": int(blocked.sum())}
        return result.metrics
