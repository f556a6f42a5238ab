"""Evaluates an actor or a baseline on held-out episodes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Literal, get_args

from gsp_agents.actions import random_policy
from gsp_agents.actor import Actor
from gsp_agents.environment import Array, Environment, Step
from gsp_agents.evaluation import evaluate
from gsp_agents.shared_environment import SharedEnvironment
from gsp_agents.simulators.external import ExperimentOver, SimulatorError
from gsp_agents.simulators.registry import Simulator
from gsp_agents.team import Ablation

_ABLATION_METRICS = ("eval/success_rate", "eval/return")


@dataclass(eq=False)
class Evaluator:
    """Plays one episode in each world of `environment`, which `simulator` opened and the caller closes.

    An external simulator's environment may be the one that training uses, and plays its next `episodes` instead.
    With `ablations`, a GSP policy is also scored with its prediction zeroed, and with the true value in its place.
    Scoring raises InterruptedError once `should_stop` is true.
    """

    simulator: Simulator
    environment: Environment
    _: KW_ONLY
    episodes: int | None = None
    seed: int = 0
    ablations: bool = False
    should_stop: Callable[[], bool] = lambda: False

    def score(self, actor: Actor) -> dict[str, float]:
        spec, gsp = self.environment.spec, actor.config.gsp
        team = partial(actor.team, spec.worlds, seed=self.seed)
        extra: dict[str, float] = {}
        # Ablations run first, so that the trajectories left in the environment are those of the real policy.
        for ablation in get_args(Ablation) if self.ablations and gsp else ():
            scores = self._score(partial(team, ablation=ablation))
            extra |= {f"{name}_{ablation}": scores[name] for name in _ABLATION_METRICS if name in scores}
        if spec.transport or actor.config.sends_messages:
            extra["eval/bytes_heard"] = actor.bytes_heard / self.simulator.ticks_per_step
        return self._score(team) | extra

    def score_baseline(self, name: Literal["scripted", "random"]) -> dict[str, float]:
        spec = self.environment.spec
        if name == "random":
            policy = random_policy(spec, self.seed)
        elif scripted := self.simulator.scripted_policy(continuous=not spec.action_count):
            policy = scripted
        else:
            raise ValueError("this simulator has no scripted policy")
        return self._score(lambda: policy)

    def _score(self, make_policy: Callable[[], Callable[[Step], Array]]) -> dict[str, float]:
        environment = self.environment
        if not isinstance(environment, SharedEnvironment):
            result = evaluate(make_policy(), environment, seed=self.seed, should_stop=self.should_stop)
            return result.metrics | self.simulator.extra_metrics(environment, result)
        metrics: dict[str, float] = {}
        environment.queue_evaluation(make_policy(), self.episodes or environment.spec.worlds, metrics.update)
        with suppress(ExperimentOver):
            environment.finish_evaluations(make_policy())
        if not metrics:
            raise SimulatorError("The simulator ended its experiment before one whole episode.")
        return metrics
