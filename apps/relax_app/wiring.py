"""The embedded column: every role in this process, with trainer and engine on one copy of the weights."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from relax_app.plan import Plan
from relax_backends import EmbeddedEngine, EngineConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.trainer.checkpoint import saved_weights
from relax_backends.trainer.forward import TorchForward
from relax_core import AlgorithmConfig, Engine, EvalConfig, RolloutConfig, SampleBus
from relax_core.controller import Controller
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.embedded.weights import InProcessSync
from relax_core.roles.actor import Actor
from relax_core.roles.advantages import Advantages
from relax_core.roles.log_probs import ActorFwd, Reference
from relax_core.roles.rollout import Rollout
from relax_core.service import Service


def build_controller(
    plan: Plan, should_stop: Callable[[], bool] = lambda: False, weights: Path | None = None
) -> Controller:
    """`weights` is a checkpoint for a run that has no trainer to restore."""
    roles, runtime = _EmbeddedRoles(plan, weights), EmbeddedRuntime()
    return Controller([Service(name, getattr(roles, name), runtime) for name in plan.roles], roles.bus, should_stop)


def build_rollout(plan: Plan, engine: Engine, bus: SampleBus) -> Rollout:
    return Rollout(
        RolloutConfig.part_of(plan.config),
        EvalConfig.part_of(plan.config),
        engine=engine,
        scorer=plan.rewards,
        bus=bus,
        prompts=plan.data.train,
        eval_sets=plan.data.evals,
        group_filter=plan.group_filter,
    )


class _EmbeddedRoles:
    """A factory for each role, under the role's name."""

    def __init__(self, plan: Plan, weights: Path | None) -> None:
        self.bus = MemoryBus()
        self._sync = InProcessSync()
        self._plan = plan
        self._weights = weights
        self._algorithm = AlgorithmConfig.part_of(plan.config)
        self._batches = RolloutConfig.part_of(plan.config)
        self._training = TrainerConfig.part_of(plan.config)

    def rollout(self) -> Rollout:
        engine = EmbeddedEngine(self._policy, EngineConfig.part_of(self._plan.config))
        self._sync.subscribe("rollout", engine)
        return build_rollout(self._plan, engine, self.bus)

    def reference(self) -> Reference:
        assert self._plan.reference is not None
        model = TorchForward(Policy(self._plan.reference), self._training)
        return Reference(model=model, bus=self.bus, temperature=self._batches.rollout_temperature)

    def advantages(self) -> Advantages:
        return Advantages(self._algorithm, bus=self.bus, max_response_len=self._batches.rollout_max_response_len)

    def actor_fwd(self) -> ActorFwd:
        model = TorchForward(self._policy, self._training)
        return ActorFwd(self._algorithm, model=model, bus=self.bus, temperature=self._batches.rollout_temperature)

    def actor(self) -> Actor:
        trainer = TorchTrainer(self._policy, self._training, self._plan.steps * self._batches.updates_per_step)
        return Actor(self._algorithm, self._batches, trainer=trainer, bus=self.bus, sync=self._sync)

    @cached_property
    def _policy(self) -> Policy:
        policy = Policy(self._plan.model, trainable=self._plan.config.trains)
        if self._weights:
            policy.load_weights(saved_weights(self._weights).items())
        return policy
