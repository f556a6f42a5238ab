"""The embedded column: every role in this process, with trainer and engine on one copy of the weights."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import torch

from relax_app.backends import confirmed, open_frozen, open_sglang
from relax_app.config import TrainConfig
from relax_app.plan import Plan
from relax_backends import EmbeddedEngine, EngineConfig, Policy, TorchTrainer, TrainerConfig
from relax_backends.hardware import GIB
from relax_backends.memory import cache_tokens
from relax_backends.model.spec import ModelSpec
from relax_backends.trainer.checkpoint import Checkpoint
from relax_backends.trainer.forward import TorchForward
from relax_core import AlgorithmConfig, Engine, EvalConfig, RolloutConfig, SampleBus, Trainer, WeightSync
from relax_core.controller import Controller
from relax_core.embedded.bus import MemoryBus
from relax_core.embedded.runtime import EmbeddedRuntime
from relax_core.embedded.weights import InProcessSync
from relax_core.roles.actor import Actor
from relax_core.roles.advantages import Advantages
from relax_core.roles.log_probs import ActorFwd, Reference
from relax_core.roles.rollout import Rollout
from relax_core.seams.trainer import LogProbModel
from relax_core.service import Service


def build_controller(plan: Plan, should_stop: Callable[[], bool] = lambda: False) -> Controller:
    """A run that only evaluates has no trainer. In its place, a role publishes whichever checkpoint is restored."""
    roles, runtime = _EmbeddedRoles(plan), EmbeddedRuntime()
    names = plan.roles if plan.config.trains else [*plan.roles, "saved_weights"]
    return Controller([Service(name, getattr(roles, name), runtime) for name in names], roles.bus, should_stop)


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


def build_reference(config: TrainConfig, model: LogProbModel, bus: SampleBus) -> Reference:
    return Reference(model=model, bus=bus, temperature=config.rollout_temperature)


def build_advantages(config: TrainConfig, bus: SampleBus) -> Advantages:
    return Advantages(AlgorithmConfig.part_of(config), bus=bus, max_response_len=config.rollout_max_response_len)


def build_actor_fwd(config: TrainConfig, model: LogProbModel, bus: SampleBus) -> ActorFwd:
    return ActorFwd(AlgorithmConfig.part_of(config), model=model, bus=bus, temperature=config.rollout_temperature)


def build_actor(config: TrainConfig, spec: ModelSpec, trainer: Trainer, bus: SampleBus, sync: WeightSync) -> Actor:
    sync = confirmed(config, sync, trainer, spec)
    return Actor(AlgorithmConfig.part_of(config), RolloutConfig.part_of(config), trainer=trainer, bus=bus, sync=sync)


class _SavedWeights:
    def __init__(self, sync: WeightSync) -> None:
        self._sync = sync

    async def load(self, directory: Path) -> None:
        self._directory = directory

    async def publish(self, version: int) -> None:
        await self._sync.publish(version, Checkpoint(self._directory).weights)


class _EmbeddedRoles:
    """A factory for each role, under the role's name."""

    def __init__(self, plan: Plan) -> None:
        self.bus = MemoryBus()
        self._sync = InProcessSync()
        self._plan, self._config = plan, plan.config
        self._training = TrainerConfig.part_of(plan.config)

    def rollout(self) -> Rollout:
        if self._config.rollout_backend == "sglang":
            engine = self._sglang()
        else:
            engine = EmbeddedEngine(self._policy, EngineConfig.part_of(self._config))
        self._sync.subscribe("rollout", engine)
        return build_rollout(self._plan, engine, self.bus)

    def reference(self) -> Reference:
        assert self._plan.reference is not None
        return build_reference(self._config, open_frozen(self._config, self._plan.reference), self.bus)

    def advantages(self) -> Advantages:
        return build_advantages(self._config, self.bus)

    def actor_fwd(self) -> ActorFwd:
        return build_actor_fwd(self._config, TorchForward(self._policy, self._training), self.bus)

    def actor(self) -> Actor:
        trainer = TorchTrainer(self._policy, self._training, self._plan.steps * self._config.updates_per_step)
        return build_actor(self._config, self._plan.model, trainer, self.bus, self._sync)

    def saved_weights(self) -> _SavedWeights:
        return _SavedWeights(self._sync)

    def _sglang(self) -> Engine:
        config, spec = self._config, self._plan.model
        shares_gpus = config.trains and spec.device.type == "cuda"
        if shares_gpus:  # Left to itself, SGLang would fill the GPU before the trainer has loaded.
            budget = cache_tokens(spec, config) * spec.cache_bytes_per_token / GIB
            config = config.model_copy(update={"kv_cache_gib": budget})
        url, threads = next(iter(config.sglang_urls), None), torch.get_num_threads()
        return open_sglang(config, spec, self._plan.work, url=url, shares_gpus=shares_gpus, threads=threads)

    @cached_property
    def _policy(self) -> Policy:
        return Policy(self._plan.model, trainable=self._config.trains)
